"""Calls into mlx-lm's loader: a bare structure, a whole model, a tokenizer."""

import contextlib
import glob
import importlib.util
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils as mlx_lm

from distq.errors import DistqError, first_line
from distq.methods.weights import Weights
from distq.sources import few_bits, reading, vision
from distq.sources.folder import ModelFolder
from distq.sources.loaders import is_known, require_mlx_vlm


def load_whole(folder: ModelFolder, trust_remote_code: bool) -> nn.Module:
    """The model with its weights still lazy. What mlx-lm runs packed, mlx-lm loads."""
    code = custom_code(folder, trust_remote_code)
    folder.fetch_weights()
    quantization = folder.quantization
    is_expanded = few_bits.is_readable(quantization) and quantization.get("quant_method") != "mxfp4"
    if folder.adapter or is_expanded or not quantization:
        return _load_floats(folder, build(folder, code))
    try:
        with plainly_named(folder.path) as path:
            if folder.loader == "mlx-vlm":
                from mlx_vlm.utils import load_model

                return vision.LanguageOnly(load_model(path, lazy=True))
            model, _ = mlx_lm.load_model(path, lazy=True, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise DistqError(
            f"mlx-lm cannot load {folder.name}: {first_line(error)}. "
            "Give a complete MLX or Hugging Face checkpoint."
        ) from error
    return model


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """mlx-lm and mlx-vlm take a folder's path for a glob, so brackets in it hide the weights."""
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="distq-") as plain:
        link = Path(plain) / "model"
        link.symlink_to(folder.absolute())
        yield link


def custom_code(folder: ModelFolder, trusted: bool) -> bytes | None:
    file = folder.config.get("model_file")
    if file is None:
        return None
    if not trusted:
        raise DistqError(
            f"{folder.name} is defined by its own code, {file}. "
            "Read it, then pass --trust-remote-code."
        )
    try:
        if Path(str(file)).name != file:
            raise FileNotFoundError
        return (folder.path / str(file)).read_bytes()
    except OSError as error:
        raise DistqError(
            f"{folder.name} is defined by {file}, which is not in its folder. Put it there, and "
            "give its bare name as model_file in config.json."
        ) from error


def build(folder: ModelFolder, code: bytes | None) -> nn.Module:
    """The unquantized structure. mlx-lm's loader would call `sanitize`, which needs weights."""
    if folder.loader == "mlx-vlm":
        return _build_with_mlx_vlm(folder)
    dropped = ("quantization", "quantization_config")
    config = {key: value for key, value in folder.config.items() if key not in dropped}
    with tempfile.TemporaryDirectory() as empty:
        (Path(empty) / "config.json").write_text(json.dumps(config))
        try:
            config = mlx_lm.load_config(Path(empty))
            if code is None:
                model_class, arguments = mlx_lm._get_classes(config)
            else:
                model_class, arguments = _custom_classes(Path(empty) / "model.py", code)
            model = model_class(arguments.from_dict(config))
        except (Exception, SystemExit) as error:  # each model fails in its own way
            why = (
                "it needs a further package" if isinstance(error, SystemExit) else first_line(error)
            )
            raise DistqError(
                f"mlx-lm cannot build {folder.name} (model type {config['model_type']}): "
                f"{why}. Give a causal language model that mlx-lm supports."
            ) from error
    if folder.ties_head:
        for module in model.modules():
            if "lm_head" in module and hasattr(module, "sanitize"):
                _let_tie(module)
    model.eval()
    return model


def _build_with_mlx_vlm(folder: ModelFolder) -> nn.Module:
    kind = folder.config["model_type"]
    require_mlx_vlm(folder.name, f"is a {kind} model that mlx-lm does not run")
    try:
        return vision.language_model(folder.config).eval()
    except Exception as error:  # each model fails in its own way
        remedy = "Give a causal language model that one of them supports."
        if is_known(folder.text_type) and folder.config.get("vision_config"):
            remedy = "--text-only keeps its language model, which mlx-lm knows."
        raise DistqError(
            f"Neither mlx-lm nor mlx-vlm can build {folder.name} (model type {kind}): "
            f"{first_line(error)}. {remedy}"
        ) from error


def _custom_classes(file: Path, code: bytes) -> tuple[Any, Any]:
    file.write_bytes(code)
    spec = importlib.util.spec_from_file_location("custom_model", file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs


def _let_tie(module: nn.Module) -> None:
    """Some models remove their head when `sanitize` finds none, and can do so only once."""
    sanitize = module.sanitize
    with contextlib.suppress(Exception):  # others only look for weights that are not there
        sanitize({})

    def repeatable(weights: Weights) -> Any:
        module["lm_head"] = None
        try:
            return sanitize(weights)
        finally:
            module.pop("lm_head", None)

    if "lm_head" not in module:
        module.sanitize = repeatable


def _load_floats(folder: ModelFolder, model: nn.Module) -> nn.Module:
    shapes = {name: array.shape for name, array in dict(tree_flatten(model.parameters())).items()}
    with mx.stream(mx.cpu):  # no GPU work may wait on the disk
        weights = reading.language_weights(reading.released(folder), model, shapes)
    reading.drop_spare_head(weights, shapes)
    reading.check(folder, {name: array.shape for name, array in weights.items()}, shapes)
    return model.load_weights(list(weights.items()))
