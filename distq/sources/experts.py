"""Experts as mlx-lm holds them, from the layouts that a model's own `sanitize` may not know.

Releases store them one by one, or fused: gate and up in one stack, and each matrix either way up.
"""

import itertools
import re
from collections.abc import Mapping

import mlx.core as mx

from distq.methods.weights import Weights

_BLOCK = re.compile(r"(.*\blayers\.(\d+)\.)(.+)")
_FIRST = (".experts.gate_up_proj", ".experts.0.gate_proj.weight")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def restacked(arrays: Weights, wanted: Mapping[str, tuple[int, ...]]) -> Weights | None:
    """None if the release has no such experts."""
    homes = {  # by block, the path within it of mlx-lm's stacks
        block[2]: block[3].removesuffix(".gate_proj.weight")
        for name, shape in wanted.items()
        if len(shape) == 3
        and name.endswith(".gate_proj.weight")
        and (block := _BLOCK.fullmatch(name))
    }
    found, renamed = dict(arrays), {}
    for name, ending in itertools.product(arrays, _FIRST):
        if name.endswith(ending) and (block := _BLOCK.fullmatch(name)) and block[2] in homes:
            parent, home = name.removesuffix(ending), block[1] + homes[block[2]]
            take = _unfused if ending == _FIRST[0] else _stacked
            found |= {f"{home}.{k}": a for k, a in take(found, f"{parent}.experts").items()}
            renamed[parent] = home.rpartition(".")[0]  # the router moves along

    def moved(name: str) -> str:
        parent = next(
            (p for p in itertools.accumulate(name.split("."), "{}.{}".format) if p in renamed), None
        )
        return name if parent is None else renamed[parent] + name.removeprefix(parent)

    return {moved(name): array for name, array in found.items()} if renamed else None


def _stacked(arrays: Weights, path: str) -> Weights:
    """Stack experts that are stored one by one, and remove them from `arrays`."""
    stacks = {}
    for leaf in (f"{projection}.weight" for projection in _PROJECTIONS):
        names = (f"{path}.{expert}.{leaf}" for expert in itertools.count())
        if matrices := [arrays.pop(n) for n in itertools.takewhile(arrays.__contains__, names)]:
            stacks[leaf] = mx.stack(matrices)
    return stacks


def _unfused(arrays: Weights, path: str) -> Weights:
    """Split two fused stacks, and remove them from `arrays`. Shapes tell their way up."""
    both, down = arrays.pop(f"{path}.gate_up_proj"), arrays.pop(f"{path}.down_proj", None)
    if down is None:
        return {}
    if both.shape[1:] != (2 * down.shape[2], down.shape[1]):
        both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
    # Only gpt-oss has biases here, and it alone interleaves gate and up.
    if (bias := arrays.pop(f"{path}.gate_up_proj_bias", None)) is None:
        stacks = [*mx.split(both, 2, axis=1), down]
        return {f"{name}.weight": stack for name, stack in zip(_PROJECTIONS, stacks, strict=True)}
    weights = both[:, ::2], both[:, 1::2], down
    biases = bias[:, ::2], bias[:, 1::2], arrays.pop(f"{path}.down_proj_bias")
    return {
        f"{name}.{leaf}": array
        for leaf, stacks in (("weight", weights), ("bias", biases))
        for name, array in zip(_PROJECTIONS, stacks, strict=True)
    }
