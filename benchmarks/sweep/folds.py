"""Fold random scales wherever distq finds that it may, and round nothing."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.methods.weights import Unpacked, Weights
from distq.settings import Recipe
from distq.sources.locating import locate
from distq.tracing.model import TracedModel
from distq.tracing.wiring import InputSet, Tracer


def fold_at_random(source: Path, window: np.ndarray) -> tuple[Weights, list[str]]:
    """All the model's weights in float32, folded, and the distinct folds as 'norm→q,k,v'."""
    cluster, random = Cluster(), np.random.default_rng(2)
    model = TracedModel(locate(str(source)), False, cluster)
    model.fetch()
    network, outer = model.network, model.read(None)
    tracer = Tracer(Tracer.probe_of(network, outer, window, cluster), Recipe(awq=True), cluster)

    weights, found = network.expand(outer), []
    for index in range(network.depth):
        block = network.expand(model.read(index))
        sets, tracer = tracer.next_block(block)
        found += sets
        weights |= block

    folded = [one for one in found if one.fold is not None]
    for one in folded:
        weights = _fold(weights, one, random)
    return weights, list(dict.fromkeys(map(_label, folded)))


def _fold(weights: Weights, one: InputSet, random: np.random.Generator) -> Weights:
    channels = one.fold.channels
    scales = mx.array(np.exp(random.uniform(-1, 1, channels.max() + 1))[channels], mx.float32)
    scaled = {f"{path}.weight": weights[f"{path}.weight"] * scales for path in one.linears}
    return one.fold.apply(Unpacked({}, weights | scaled), scales).plain


def _label(one: InputSet) -> str:
    return f"{_short(one.fold.producer)}→{','.join(dict.fromkeys(map(_short, one.linears)))}"


def _short(path: str) -> str:
    name = next(step for step in reversed(path.split(".")) if not step.isdigit())
    name = re.sub(r"(?<!^c)_proj|_with_mqa", "", name)
    for long, short in (("layer_?norm", "ln"), ("attention", "attn"), ("feedforward", "ff")):
        name = re.sub(long, short, name)
    return name
