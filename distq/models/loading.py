"""Calls into mlx-lm's loader: a bare structure, a whole model, a tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_lm import utils as mlx_lm

from distq.errors import DistqError, first_line
from distq.models.folder import ModelFolder

Tokenizer = Any  # mlx-lm's wrapper, which forwards to a transformers tokenizer


def load_tokenizer(folder: ModelFolder, trust_remote_code: bool) -> Tokenizer:
    remedy = "Give a model with its tokenizer files; custom code needs --trust-remote-code."
    try:
        tokenizer = mlx_lm.load_tokenizer(
            folder.path,
            {"trust_remote_code": trust_remote_code},
            eos_token_ids=mlx_lm.load_config(folder.path).get("eos_token_id"),
        )
    except Exception as error:  # transformers raises many kinds
        raise DistqError(
            f"The tokenizer of {folder.name} did not load: {first_line(error)}. {remedy}"
        ) from error
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise DistqError(f"The tokenizer of {folder.name} has no vocabulary. {remedy}")
    return tokenizer


def load_whole(folder: ModelFolder, trust_remote_code: bool) -> nn.Module:
    """The model as stock mlx-lm loads it, with its weights still lazy."""
    custom_code(folder, trust_remote_code)
    folder.fetch_weights()
    try:
        model, _ = mlx_lm.load_model(folder.path, lazy=True, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise DistqError(
            f"mlx-lm cannot load {folder.name}: {first_line(error)}. "
            "Give a complete MLX or Hugging Face checkpoint."
        ) from error
    return model


def custom_code(folder: ModelFolder, trusted: bool) -> bytes | None:
    file = folder.config.get("model_file")
    if file is None:
        return None
    if not trusted:
        raise DistqError(
            f"{folder.name} is defined by its own code, {file}. "
            "Read it, then pass --trust-remote-code."
        )
    return (folder.path / str(file)).read_bytes()


def build(folder: ModelFolder, code: bytes | None) -> nn.Module:
    """The unquantized structure, through mlx-lm's loader on a folder without weights."""
    dropped = ("quantization", "quantization_config")
    config = {key: value for key, value in folder.config.items() if key not in dropped}
    with tempfile.TemporaryDirectory() as empty:
        if code is not None:
            config["model_file"] = "model.py"
            (Path(empty) / "model.py").write_bytes(code)
        (Path(empty) / "config.json").write_text(json.dumps(config))
        try:
            model, _ = mlx_lm.load_model(
                Path(empty), lazy=True, strict=False, trust_remote_code=code is not None
            )
        except (ValueError, TypeError, KeyError, SystemExit) as error:
            raise DistqError(
                f"mlx-lm cannot build {folder.name} (model type {config['model_type']}): "
                f"{first_line(error)}. Give a causal language model that mlx-lm supports."
            ) from error
    return model
