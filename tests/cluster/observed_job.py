"""Run under mpirun: `distq`, saving each rank's first statistics, loss and gradients."""

import os
import sys

from distq import backend

backend.prepare()

import mlx.core as mx  # noqa: E402

from distq.cli import main  # noqa: E402
from distq.cluster import wire  # noqa: E402
from distq.methods import descent, statistics  # noqa: E402

wire.MESSAGE_BYTES = 40_000  # so that arrays are split and bundled
seen = {}


def watch(module, name, arrays_of):
    original = getattr(module, name)

    def watched(*arguments):
        result = original(*arguments)
        for key, array in arrays_of(result).items():
            seen.setdefault(f"{name} {key}", array)
        return result

    setattr(module, name, watched)


watch(statistics, "collect", lambda s: {f"gram{len(s.gram)}": s.gram} if s else {})
watch(descent, "mean_loss", lambda loss: {"first": mx.array(loss)})
watch(descent, "mean_gradients", lambda all: {k: g for k, g in all.items() if ".layers.0." in k})
status = main(sys.argv[2:])
mx.save_safetensors(f"{sys.argv[1]}-{os.environ['OMPI_COMM_WORLD_RANK']}.safetensors", seen)
sys.exit(status)
