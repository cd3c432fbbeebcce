"""Find the tensors of a source's files that a PEFT adapter changes.

PEFT names a layer as transformers holds it, which may rename it on loading and fuses experts.
transformers' table of those changes needs PyTorch, so here layers are matched by block and shape.
"""

import re
from collections import defaultdict
from collections.abc import Callable

import mlx.core as mx

from distq.methods.weights import Weights, to_float32

Factors = dict[str, tuple[mx.array, mx.array]]  # by PEFT's path: A (rank, inputs), B (rows, rank)
Stack = list[list[str]]  # by expert, its tensors in the order of their rows; or [[a fused stack]]

_WRAPPERS = {"base_model", "base_layer", "token_adapter", "model", "transformer", "language_model"}
_WRAPPERS |= {"backbone"}
_FUSED = re.compile(r".*\.experts(\.base_layer)*")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)(?:\.weight)?")
_ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}
_OF_A_TOWER = re.compile(r"vis(ion|ual)|audio|projector")


class Names:
    """The tensors of a source's files, by block."""

    def __init__(self, weights: Weights) -> None:
        self._shapes = defaultdict[object, dict[str, tuple[int, ...]]](dict)
        for name, array in weights.items():
            self._shapes[_block(name)][name] = array.shape

    def of(self, name: str, shape: tuple[int, ...] | None = None) -> str:
        """The files' name for one of PEFT's. If none stands out, that itself, which they lack."""
        steps, shapes = _steps(name), self._shapes[_block(name)]
        if same := [other for other in shapes if _steps(other) == steps]:
            return same[0]
        alike = [other for other in shapes if other.endswith(steps[-1]) and shapes[other] == shape]
        # The layer's own name counts first. A renamed one must be the only one of its shape.
        named = [other for other in alike if _steps(other)[-2:] == steps[-2:]]
        found = named or (alike if _block(name)[1] else [])
        return found[0] if len(found) == 1 else name

    def is_on_experts(self, path: str) -> bool:
        """Whether it is a fused stack, or one expert that the files do not have by that name."""
        name = f"{path}.weight"
        is_expert = _FUSED.fullmatch(path) or _ONE_EXPERT.fullmatch(path)
        return bool(is_expert) and self.of(name) not in self._shapes[_block(name)]


def merged_experts(
    weights: Weights, factors: Factors, scale: Callable[[str, int], float]
) -> Weights:
    """The changed tensors. Raises LookupError, with the cause, for factors that have no place."""
    by_block, changed = defaultdict[object, Factors](dict), Weights()
    for path, pair in factors.items():
        by_block[_block(path)[1][0]][path] = pair
    for block, own in by_block.items():
        first, last = _stacks(weights, block)
        # By layer and expert, the changes to its rows from some row on.
        changes = defaultdict[tuple[bool, int], list[tuple[int, mx.array]]](list)
        shapes = _upright(weights, first, last)
        fused = {path: pair for path, pair in own.items() if _FUSED.fullmatch(path)}
        for path, (a, b) in fused.items():
            is_last, flipped = _place(path, fused, [shape[1:] for shape in shapes])
            count = shapes[0][0]
            # A has each expert's rows together, while B's columns take the experts in turn.
            a, b = mx.unflatten(a, 0, (count, -1)), mx.unflatten(b, 1, (-1, count))
            for expert in range(count):
                delta = scale(path, a.shape[1]) * (
                    to_float32(b[..., expert]) @ to_float32(a[expert])
                )
                changes[is_last, expert].append((0, delta.T if flipped else delta))
        for path in own.keys() - fused:
            (a, b), found = own[path], _ONE_EXPERT.fullmatch(path)
            if not found or found[3] not in _ROLES or int(found[2]) >= shapes[0][0]:
                raise LookupError(f"{path} has no counterpart")
            role, delta = _ROLES[found[3]], scale(path, len(a)) * (to_float32(b) @ to_float32(a))
            changes[role == 2, int(found[2])].append(((shapes[0][1] - len(b)) * (role == 1), delta))
        for is_last, stack in ((False, first), (True, last)):
            by_expert = {e: one for (which, e), one in changes.items() if which == is_last}
            changed |= _changed(weights, stack, by_expert, _is_transposed(weights, first, last))
    return changed


def _changed(
    weights: Weights, stack: Stack, changes: dict[int, list[tuple[int, mx.array]]], transposed: bool
) -> Weights:
    def plus(matrix: mx.array, start: int, expert: int) -> mx.array:
        """matrix: an expert's rows from `start` on."""
        total = to_float32(matrix)
        for first, delta in changes.get(expert, ()):
            low, high = max(first, start), min(first + len(delta), start + len(matrix))
            if delta.shape[1] != matrix.shape[1]:
                raise LookupError(f"its change to {stack[0][0]} has another shape")
            if low < high:
                total = total.at[low - start : high - start].add(delta[low - first : high - first])
        return total.astype(matrix.dtype)

    found = {}
    for expert, names in enumerate(stack if changes else ()):
        start = 0
        for name in names:
            if (array := weights[name]).ndim == 2:
                found[name], start = plus(array, start, expert), start + len(array)
                continue
            matrices = [plus(m.T if transposed else m, start, e) for e, m in enumerate(array)]
            found[name] = mx.stack([matrix.T if transposed else matrix for matrix in matrices])
            start += len(matrices[0])
    return found


def _stacks(weights: Weights, block: object) -> tuple[Stack, Stack]:
    """A block's first layer of experts, which is gate and up, and its last."""
    own = [name for name in weights if _block(name)[1][:1] == (block,) and not _block(name)[0]]
    singles = [
        found for name in own if (found := _ONE_EXPERT.fullmatch(name)) and found[3] in _ROLES
    ]
    by_expert = defaultdict[int, list[str]](list)
    for found in sorted(singles, key=lambda found: (int(found[2]), _ROLES[found[3]])):
        by_expert[int(found[2])].append(found[0])
    fused = [n for n in own if weights[n].ndim == 3 and re.search(r"experts|moe|switch", n)]
    fused.sort(key=lambda name: (bool(re.search("down|output", name)), name))
    experts = list(by_expert.values()) or [fused]
    if len(experts[0]) < 2:
        raise LookupError(f"block {block} has no experts")
    return [names[:-1] for names in experts], [names[-1:] for names in experts]


def _is_transposed(weights: Weights, first: Stack, last: Stack) -> bool:
    """Whether gate and up are fused in one stack of (experts, inputs, outputs)."""
    both, down = weights[first[0][0]].shape, weights[last[0][0]].shape
    return len(both) == 3 and both[1:] not in ((2 * down[2], down[1]), (down[2], down[1]))


def _upright(weights: Weights, first: Stack, last: Stack) -> list[tuple[int, int, int]]:
    """(experts, rows, inputs) of each of the two layers."""
    shapes, rows = [], -1 if _is_transposed(weights, first, last) else -2
    for stack in (first, last):
        own = [weights[name].shape for name in stack[0]]
        count = own[0][0] if len(own[0]) == 3 else len(stack)
        shapes.append((count, sum(shape[rows] for shape in own), own[0][-3 - rows]))
    return shapes


def _place(path: str, fused: Factors, shapes: list[tuple[int, ...]]) -> tuple[bool, bool]:
    """Whether the factors are of the last layer, and whether their product lies transposed.

    Releases of PEFT differ in the second, so it is told from the shapes of all of a block's.
    """

    def layers(pair: tuple[mx.array, mx.array], flipped: bool) -> list[int]:
        shape = (len(pair[1]), pair[0].shape[1])[:: -1 if flipped else 1]
        return [index for index, wanted in enumerate(shapes) if wanted == shape]

    ways = [way for way in (False, True) if all(layers(pair, way) for pair in fused.values())]
    if shapes[0] == shapes[1][::-1]:  # experts without a gate, which only newer releases know
        ways = ways[:1]
    if len(ways) != 1:
        cause = "is square, so nothing tells which way up it lies" if ways else "has no counterpart"
        raise LookupError(f"{path} {cause}")
    return bool(layers(fused[path], ways[0])[0]), ways[0]


def _steps(name: str) -> list[str]:
    return [step for step in name.split(".") if step not in _WRAPPERS]


def _block(name: str) -> tuple[bool, tuple[str, ...]]:
    """Whether a tensor is of a tower, and the numbers in its name."""
    return bool(_OF_A_TOWER.search(name)), tuple(filter(str.isdigit, name.split(".")))
