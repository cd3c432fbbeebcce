"""Quantize a tiny random model of every type in the installed mlx-lm."""

from distq import backend

backend.prepare()  # before any module here imports MLX
