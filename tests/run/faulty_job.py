"""Run under mpirun: `distq`, with a fault on one rank.

    faulty_job FAULT RANK MOMENT distq's arguments...

A moment is a number, which counts the rank's collectives and file operations, or the name of
one of them. FAULT is kill, stop, raise, dawdle, diverge, or count, which writes their list
to the file MOMENT, with the rank after its name. RANK may be `all`.
"""

import json
import os
import pathlib
import shutil
import signal
import sys
import time

from distq import backend

backend.prepare()

from distq.checkpoint import writer  # noqa: E402
from distq.cli import main  # noqa: E402
from distq.cluster.mpi import MpiCluster  # noqa: E402
from distq.methods import affine  # noqa: E402
from distq.run import destination, journal  # noqa: E402
from distq.stages import block  # noqa: E402

fault, victim, moment, *arguments = sys.argv[1:]
rank, passed = os.environ["OMPI_COMM_WORLD_RANK"], []


def strike():
    if fault in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    elif fault == "raise":
        raise ZeroDivisionError("injected")
    elif fault == "dawdle":
        time.sleep(8)
    elif fault == "diverge":
        pack_codes = affine.pack_codes
        affine.pack_codes = lambda codes, bits: pack_codes(codes[::-1], bits)


def mark(name):
    passed.append(name)
    if moment in (str(len(passed) - 1), f"{name}#{passed.count(name)}"):
        print(f"fault at {time.time()}", file=sys.stderr, flush=True)
        strike()


def watch(owner, name):
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        mark(name)
        result = original(*args, **kwargs)
        mark(f"after {name}")
        return result

    setattr(owner, name, watched)


if victim in (rank, "all"):
    for owner, name in (
        (MpiCluster, "all_sum"),
        (MpiCluster, "lead"),
        (block, "calibrate"),
        (journal.Journal, "_commit"),
        (writer, "save_arrays"),
        (writer, "write_small_files"),
        (destination, "_swap"),
        (pathlib.Path, "unlink"),
        (shutil, "rmtree"),
    ):
        watch(owner, name)
status = main(arguments)
if fault == "count":
    pathlib.Path(f"{moment}{rank}").write_text(json.dumps(passed))
sys.exit(status)
