"""A whole model, ready to generate on this device."""

import importlib.util
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, get_total_parameters, load_adapters

from distq.backend import device
from distq.errors import DistqError, first_line
from distq.events import Listener, Notice
from distq.methods.weights import is_float
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_whole

Loading = Callable[[int, int], None]  # told the bytes of weights that are ready, and their total


def load_for_generation(
    folder: ModelFolder,
    trusted: bool,
    report: Listener,
    adapter: Path | None = None,
    progress: Loading | None = None,
) -> nn.Module:
    model = load_whole(folder, trusted)
    if adapter is not None:
        try:
            model = load_adapters(model, str(adapter))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            raise DistqError(
                f"The adapter {adapter} does not load into {folder.name}: {first_line(error)}. "
                "Give an adapter that mlx_lm.lora trained on this model."
            ) from error
    return made_ready(model, report, progress)


def made_ready(model: nn.Module, report: Listener, progress: Loading | None = None) -> nn.Module:
    """Prepare a model to generate. On a CPU that expands it to float32, which is far quicker."""
    if device.on_cpu():
        if 4 * get_total_parameters(model) < 0.75 * device.room():
            model.set_dtype(mx.float32)
            model = dequantize_model(model)
        else:
            report(Notice("The model is too large to expand to float32, so it will run slowly."))
    model.eval()
    return evaluated(model, progress)


def evaluated(model: nn.Module, progress: Loading | None = None) -> nn.Module:
    """One weight at a time, so that a GPU never waits long for the disk."""
    parameters, done = dict(tree_flatten(model.parameters())).values(), 0
    total = sum(parameter.nbytes for parameter in parameters)
    for parameter in [mx.zeros(0), *parameters]:
        mx.eval(parameter)
        done += parameter.nbytes
        if progress:
            progress(done, total)
    return model


def computes_in(model: nn.Module) -> str:
    """The float type of most of its parameters, and so of its activations."""
    parameters = filter(is_float, dict(tree_flatten(model.parameters())).values())
    return Counter(device.dtype_name(p.dtype) for p in parameters).most_common(1)[0][0]


def laid_out_for_one_token(model: nn.Module) -> nn.Module:
    """OpenBLAS repacks a weight for each product, and does that faster if it lies by columns."""
    if device.on_cpu():
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Embedding) and module.weight.dtype == mx.float32:
                module.weight = mx.contiguous(module.weight.T).T
                mx.eval(module.weight)
    return model


def require_extra(module: str, extra: str, flag: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise DistqError(
            f"{flag} needs the {extra} extra, which is not installed. "
            f'In a clone of distq, run: pip install ".[{extra}]"'
        )
