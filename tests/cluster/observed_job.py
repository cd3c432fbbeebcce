"""Run under mpirun: `distq`, with every sum over ranks held against the sum of one rank.

Alone, it saves its sums in the file that the first argument names. Several ranks check each of
theirs against that, and carry on with the saved one. Otherwise a sum's last bit would soon flip a
rounding, and from there on the two jobs could be compared only loosely.
"""

import itertools
import os
import sys

from distq import backend

backend.prepare()

import mlx.core as mx  # noqa: E402

from distq.cli import main  # noqa: E402
from distq.cluster import Cluster, wire  # noqa: E402
from distq.cluster.mpi import MpiCluster  # noqa: E402

wire.MESSAGE_BYTES = 40_000  # so that arrays are split and joined
is_alone = os.environ["OMPI_COMM_WORLD_SIZE"] == "1"
saved, turns = {} if is_alone else mx.load(sys.argv[1]), itertools.count()


def watch(method, tolerance):
    owner = Cluster if is_alone else MpiCluster
    original = getattr(owner, method)

    def watched(*arguments):
        sums = original(*arguments)
        if any(total.dtype == mx.int16 for total in sums.values()):
            return sums  # the inside of a coarse sum
        turn = next(turns)
        for name, total in sums.items():
            key = f"{turn} {method} {name}"
            expected = saved.setdefault(key, mx.array(total)) if is_alone else saved[key]
            assert mx.abs(total - expected).max() <= tolerance * mx.abs(expected).max(), key
            sums[name] = mx.array(expected)
        return sums

    setattr(owner, method, watched)


watch("sum_for", 1e-4)
watch("all_sum_coarsely", 1e-3)
status = main(sys.argv[2:])
if is_alone:
    mx.save_safetensors(sys.argv[1], saved)
sys.exit(status)
