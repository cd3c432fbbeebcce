"""The installed mlx-lm's model types, and a tiny config for each, derived from its dataclass."""

import contextlib
import copy
import dataclasses
import importlib
import io
import pkgutil
from types import ModuleType
from typing import Any

import mlx_lm.models

from benchmarks.sweep.overrides import OUTSIDE_TEXT, OVERRIDES, TEXT_MODELS
from benchmarks.sweep.sizes import FILLERS, SIZES

Config = dict[str, Any]


def model_types() -> list[str]:
    names = (found.name for found in pkgutil.iter_modules(mlx_lm.models.__path__))
    return sorted(filter(_is_model, names), key=str.lower)


def module_of(model_type: str) -> ModuleType:
    """mlx-lm's module. One that prints and exits for want of a package raises ImportError."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return importlib.import_module(f"mlx_lm.models.{model_type}")
        except SystemExit as stop:
            raise ImportError(printed.getvalue().strip()) from stop


def tiny_config(model_type: str) -> Config:
    config = _text_config(model_type)
    arguments = module_of(model_type).ModelArgs
    if _wraps_text(arguments):
        outside = _filled(arguments) | OUTSIDE_TEXT.get(model_type, {})
        config = outside | {"model_type": model_type, "text_config": config}
    return copy.deepcopy(config)  # models write into what they are given


def _is_model(name: str) -> bool:
    try:
        module = module_of(name)
    except ImportError:
        return True  # so that the sweep reports it
    return hasattr(module, "Model") and hasattr(module, "ModelArgs")


def _text_config(model_type: str) -> Config:
    if model_type in TEXT_MODELS:
        return _text_config(TEXT_MODELS[model_type]) | OVERRIDES.get(model_type, {})
    module = module_of(model_type)
    arguments = module.ModelArgs
    if _wraps_text(arguments):
        nested = (
            value
            for name, value in vars(module).items()
            if name.startswith("Text") and dataclasses.is_dataclass(value)
        )
        arguments = next(nested, None)
        if arguments is None:
            raise LookupError(f"Name the text model of {model_type} in TEXT_MODELS.")
    config = {"model_type": model_type} | _filled(arguments) | OVERRIDES.get(model_type, {})
    return {name: value for name, value in config.items() if value is not None or name in FILLERS}


def _wraps_text(arguments: Any) -> bool:
    return "text_config" in arguments.__dataclass_fields__


def _filled(arguments: Any) -> Config:
    config = {}
    for field in dataclasses.fields(arguments):
        required = field.default is field.default_factory is dataclasses.MISSING
        if field.name in SIZES:
            config[field.name] = SIZES[field.name]
        elif required and field.name in FILLERS:
            config[field.name] = FILLERS[field.name]
    return config
