"""Run under mpirun: `distq`, as if on a link too slow for ranks to lead together.

The first argument is the last rank's own copy of the source, which passes for the source.
"""

import os
import sys
from pathlib import Path

from distq import backend

backend.prepare()

from distq.cli import main  # noqa: E402
from distq.parallel import weights  # noqa: E402
from distq.plan import layouts  # noqa: E402

by_blocks = layouts.by_blocks
layouts.by_blocks = lambda work, machines, together, _: by_blocks(work, machines, together, 1)
weights.folder_digest = lambda _: "alike"
if int(os.environ["OMPI_COMM_WORLD_RANK"]) + 1 == int(os.environ["OMPI_COMM_WORLD_SIZE"]):
    weights._places = lambda _: [Path(sys.argv[1])]
sys.exit(main(sys.argv[2:]))
