"""Quantize a tiny random model of every type in the installed mlx-lm."""

import sys

from distq import backend

backend.prepare()  # before any module here imports MLX
if "--metal" in sys.argv:  # before any model is imported
    from benchmarks.sweep.metal import emulate

    emulate()
