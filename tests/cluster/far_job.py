"""Run under mpirun: `distq`, as if the source were on rank 0's disk alone.

The first argument is `-`, or a block at whose journal entry rank 0 fails.
"""

import os
import sys

from distq import backend

backend.prepare()

from distq.cli import main  # noqa: E402
from distq.cluster import post  # noqa: E402
from distq.run.entries import Entries  # noqa: E402
from distq.sources import reading, supply  # noqa: E402

post._CHUNK = 50_000
if os.environ["OMPI_COMM_WORLD_RANK"] != "0":
    supply._places, reading.released = lambda _: [], None


def failing(entries, name, *rest, write=Entries.write):
    write(entries, name, *rest)
    if name == sys.argv[1]:
        raise ZeroDivisionError("injected")


Entries.write = failing
sys.exit(main(sys.argv[2:]))
