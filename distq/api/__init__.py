"""The Python API: the commands' settings as keywords, and their notices through `logging`."""

# ruff: noqa: E402
from distq import backend

backend.prepare()  # before anything imports MLX
backend.ask_for_exact_products()  # a program may generate first, and quantize later

from distq.api.jobs import dry_run, improve, quantize, quantize_sizes, verify
from distq.api.loading import load, load_async, load_vocabulary
from distq.api.model import Generation, Model, Vocabulary
from distq.errors import DistqError, UsageError
from distq.generate.chunks import Candidate, Chunk, Ending, Token

__all__ = [
    "Candidate",
    "Chunk",
    "DistqError",
    "Ending",
    "Generation",
    "Model",
    "Token",
    "UsageError",
    "Vocabulary",
    "dry_run",
    "improve",
    "load",
    "load_async",
    "load_vocabulary",
    "quantize",
    "quantize_sizes",
    "verify",
]
