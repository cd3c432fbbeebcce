"""Count the work in a job that a GPU would not make quicker, on one random block of real shape.

The job has 128 windows of 32 tokens, and chooses between devices as for a GPU. Prints one JSON
line, with what the plan's cost model expects beside each count:

    waits         times that Python waited for MLX; on a Mac, each is a round trip to the GPU
    numpy_gb      what was handed from MLX to NumPy
    host_seconds  this thread's CPU time outside those waits, and MLX's CPU-only factorisations
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from distq import backend

backend.prepare()

import mlx.core as mx  # noqa: E402
import numpy as np  # noqa: E402

from distq import cli  # noqa: E402
from distq.backend import device  # noqa: E402
from distq.plan import cost, planning  # noqa: E402
from tests import tiny  # noqa: E402
from tests.shapes import SHAPES  # noqa: E402

BLOCKS = {"dense": "Llama-3-8B", "experts": "Qwen3-30B-A3B"}
_NOTHING_PENDING = 15e-6  # seconds


class Census:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(host_seconds=-time.thread_time())
        self._eval, mx.eval = mx.eval, self._wait
        for name in ("array", "asarray", "ascontiguousarray"):
            setattr(np, name, self._reading(getattr(np, name), 1e-9))
        for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
            setattr(mx.array, name, self._reading(getattr(mx.array, name), 0))
        for name in ("cholesky", "tri_inv"):
            setattr(mx.linalg, name, functools.partial(self._lapack, getattr(mx.linalg, name)))

    def _wait(self, *trees: object) -> None:
        began, busy = time.perf_counter(), time.thread_time()
        self._eval(*trees)
        self.counts["waits"] += time.perf_counter() - began > _NOTHING_PENDING
        self.counts["host_seconds"] -= time.thread_time() - busy

    def _reading(self, read: Callable[..., Any], gb_a_byte: float) -> Callable[..., Any]:
        def counted(given: Any, *args: Any, **options: Any) -> Any:
            if isinstance(given, mx.array):
                self._wait(given)
                self.counts["numpy_gb"] += gb_a_byte * given.nbytes
            return read(given, *args, **options)

        return counted

    def _lapack(self, routine: Callable[..., mx.array], matrix: mx.array, **options: Any) -> Any:
        self._wait(matrix)
        began, result = time.process_time(), routine(matrix, **options)
        self._wait(result)
        self.counts["host_seconds"] += time.process_time() - began
        return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("block", choices=BLOCKS)
    options, flags = parser.parse_known_args()
    config = SHAPES[BLOCKS[options.block]][1] | {"num_hidden_layers": 1}
    config["vocab_size"] = tiny.VOCABULARY
    device.on_cpu = lambda: False
    plans, fitted = [], planning.fitted
    planning.fitted = lambda *given: plans.append(fitted(*given)) or plans[-1]
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(sys.stderr):
        (source := Path(name, "source")).mkdir()
        tiny.CONFIGS[config["model_type"]] = config
        tiny.save_model(source, config["model_type"])
        (text := Path(name, "text.txt")).write_text(tiny.prose(100_000, 0))
        job = [*tiny.job(source, Path(name, "out"), text), "--num-samples", 128]
        census = Census()
        if status := cli.main(list(map(str, [*job, "--sequence-length", 32, *flags]))):
            return status
        census.counts["host_seconds"] += time.thread_time()
    work, speed = plans[0].work, plans[0].machines[0].speed
    stages = (cost.before_blocks(work), cost.blocks(work), cost.after_blocks(work))
    whole = sum((one for part in stages for one in part.values()), cost.Cost())
    planned = {"waits": whole.waits, "host_seconds": whole.host / speed.host + whole.python}
    counts = dict(census.counts) | {f"planned_{key}": count for key, count in planned.items()}
    print(json.dumps({"block": options.block} | {k: round(n, 1) for k, n in counts.items()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
