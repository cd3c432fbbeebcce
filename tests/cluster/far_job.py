"""Run under mpirun: `distq`, as if the source were on rank 0's disk alone.

The first argument is `-`, or a block at whose journal entry rank 0 fails.
"""

import os
import sys

from distq import backend

backend.prepare()

from distq.cli import main  # noqa: E402
from distq.cluster import transfers  # noqa: E402
from distq.parallel import weights  # noqa: E402
from distq.run.journal import Journal  # noqa: E402
from distq.sources import reading  # noqa: E402
from distq.training import result  # noqa: E402
from tests import tiny  # noqa: E402

transfers._CHUNK = 50_000
if os.environ["OMPI_COMM_WORLD_RANK"] != "0":
    weights._places, reading.released, result.identity = lambda _: [], None, None


def failing(journal, name, *rest, write=Journal.write):
    write(journal, name, *rest)
    if name == sys.argv[1] and os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        raise ZeroDivisionError("injected")


def telling(model, part, prefetch=weights.SharedModel.prefetch, **options):
    awaited = model._arriving.get(part)
    prefetch(model, part, **options)
    if part == 0 and model._arriving.get(part) is not awaited:
        print(f"Rank {model._sender} sends block 0 of {model.folder.name}.", file=sys.stderr)


Journal.write, weights.SharedModel.prefetch = failing, telling
with tiny.steps_for_seconds():
    sys.exit(main(sys.argv[2:]))
