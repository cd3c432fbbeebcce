"""Distributed 2 to 8-bit quantization of language models for MLX.

The `distq` command, its JSON and the names here are the public interface. The modules are internal.
"""

import importlib

__version__ = "0.2.0"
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
    "__version__",
    "dry_run",
    "improve",
    "load",
    "load_async",
    "load_vocabulary",
    "quantize",
    "quantize_sizes",
    "verify",
]


def __getattr__(name: str) -> object:
    # On first use, so that the command answers --help without MLX. Types are in __init__.pyi.
    if name in __all__:
        return getattr(importlib.import_module("distq.api"), name)
    raise AttributeError(f"module 'distq' has no attribute {name!r}")
