"""From a release's files to lazy arrays under the names that mlx-lm gives them."""

import functools
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from distq.errors import DistqError
from distq.methods.affine import rows_of
from distq.methods.weights import Weights, is_float
from distq.settings import Precision
from distq.sources import exceptions, experts, few_bits, mistral
from distq.sources.folder import ModelFolder
from distq.sources.headers import Tensor

Shapes = dict[str, tuple[int, ...]]
Transform = Callable[[Weights], Weights]

# Constants that older releases of transformers saved among the weights.
_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", ".position_ids")
_LANGUAGE_MODEL = re.compile(r"(?:model\.)?(?:text_model|language_model|llm)\.(?:model\.)?(.+)")
# Prefixes to replace. Releases of one model differ by these, and a `sanitize` may know only one.
_LAYOUTS: tuple[dict[str, str], ...] = (
    {},
    {"transformer.": ""},
    {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    },
    {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
)


@dataclass(frozen=True)
class Release:
    """A model's tensors as its files hold them. Lazy, and each is read from disk at most once."""

    folder: ModelFolder
    arrays: Weights
    tensors: dict[str, Tensor]
    experts: slice | None = None  # see `few_bits.expand`

    def expanded(self) -> Weights:
        return next(_transforms(self))(self.arrays)

    def transformed(self) -> Weights:
        arrays = self.arrays
        for transform in _transforms(self):
            arrays = transform(arrays)
        return arrays


def released(folder: ModelFolder) -> Release:
    tensors = {name: one for held in folder.tensors().values() for name, one in held.items()}
    return Release(folder, folder.arrays(), tensors)


def _transforms(release: Release) -> Iterator[Transform]:
    """In order. Each is lazy, and works on arrays under the release's own names."""
    folder, dtype = release.folder, getattr(mx, release.folder.declared_dtype)
    yield functools.partial(
        few_bits.expand, folder.name, release.tensors, folder.quantization, dtype, release.experts
    )
    yield functools.partial(mistral.renamed, folder.config)
    if folder.adapter:
        # PEFT goes by the layer, whatever an adapter's config says, and only GPT-2 has Conv1D.
        transposed = folder.config["model_type"] == "gpt2"
        yield functools.partial(folder.adapter.before_sanitize, transposed=transposed)
    if renamed := exceptions.RENAMED.get(folder.config["model_type"]):
        yield functools.partial(_with_replaced, renamed)
    if folder.unwrapped:
        yield _language_model_alone


def _with_replaced(parts: dict[str, str], arrays: Weights) -> Weights:
    for old, new in parts.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    return arrays


def _language_model_alone(arrays: Weights) -> Weights:
    """Under the names that it would have in a release of its own."""
    if not any(map(_LANGUAGE_MODEL.fullmatch, arrays)):
        return {name: a for name, a in arrays.items() if name.startswith(("model.", "lm_head."))}
    found = {name: array for name, array in arrays.items() if name.startswith("lm_head.")}
    for name, array in arrays.items():
        if inner := _LANGUAGE_MODEL.fullmatch(name):
            found["model." * (not inner[1].startswith(("lm_head.", "output."))) + inner[1]] = array
    return found


def sanitized(release: Release, sanitize: Transform, wanted: Shapes) -> Weights:
    """The release after `sanitize`, in the layout that gives the most of what is wanted."""
    best: tuple[int, Weights] | None = None
    failures = []
    for arrays in _layouts(release.transformed(), wanted):
        try:
            found = sanitize(arrays)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            failures.append(error)
            continue
        missing = sum(not _fits(found.get(name), shape) for name, shape in wanted.items())
        if not missing:
            return found
        if best is None or missing < best[0]:
            best = missing, found
    if best is None or (failures and best[0] == len(wanted)):
        raise mismatch(release.folder, f"missing or misshapen weights ({failures[0]!r})")
    return best[1]


def _fits(array: mx.array | None, shape: tuple[int, ...]) -> bool:
    """Packed layers are narrower, and a stack may hold only some of its experts."""
    return array is not None and (not is_float(array) or array.shape[-2:] == shape[-2:])


def unused(release: Release, used: list[mx.array]) -> list[str]:
    left = release.arrays.keys() - behind(release, used)
    return sorted(
        name for name in left if not (name.endswith(_BUFFERS) or few_bits.is_unused(name))
    )


def behind(release: Release, used: list[mx.array]) -> list[str]:
    """The release's tensors from which `used` is made."""
    read = frozenset[str]().union(*_origins(release, used))
    return [name for name in release.arrays if name in read]


def _origins(release: Release, arrays: list[mx.array]) -> list[frozenset[str]]:
    """For each array, the release's tensors that it is made from, by MLX's own graph of them."""
    # A call can name only 1,024 arrays. So each list is known by the order of one node's inputs.
    lists = {"stored": list(release.arrays.values()), "made": list(map(mx.stop_gradient, arrays))}
    marks: dict[str, Any] = {key: mx.depends(mx.array(0), one) for key, one in lists.items()}
    graph, inputs = io.StringIO(), defaultdict[str, list[str]](list)
    mx.export_to_dot(graph, *marks.values(), **marks)
    for source, target in re.findall(r'"?(\w+)"? -> "?(\w+)', graph.getvalue()):
        inputs[target].append(source)
    stored, made = (inputs[inputs[key][0]][1:] for key in lists)
    names = dict(zip(stored, release.arrays, strict=True))

    def reached(start: str) -> frozenset[str]:
        seen, waiting = set(), [start]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += inputs[node]
        return frozenset(names[node] for node in seen if node in names)

    return list(map(reached, made))


def exact_precisions(release: Release, weights: Weights) -> dict[str, Precision]:
    """By name, the weights that are made only of values which MLX can hold in few bits."""
    packed = few_bits.find(release.tensors, release.folder.quantization)
    exact = {part: one.exact for one in packed if one.exact for part in one.parts}
    if not exact:
        return {}
    kinds = (set(map(exact.get, names)) for names in _origins(release, list(weights.values())))
    return {
        name: one
        for name, own in zip(weights, kinds, strict=True)
        for one in own
        if one and len(own) == 1
    }


def language_weights(release: Release, model: nn.Module, shapes: Shapes) -> Weights:
    folder, found = release.folder, sanitized(release, getattr(model, "sanitize", dict), shapes)
    found = {name: a for name, a in found.items() if name in shapes or not name.endswith(_BUFFERS)}
    if folder.adapter is None:
        return found
    for path in [name.removesuffix(".scales") for name in found if name.endswith(".scales")]:
        if (name := f"{path}.weight") in shapes:  # the adapter was trained on an MLX checkpoint
            found[name] = rows_of(found, path, shapes[name][-1], None)
            found[name] = found[name].astype(found.pop(f"{path}.scales").dtype)
            found.pop(f"{path}.biases")
    return folder.adapter.after_sanitize(found, model)


def spare_head(weights: Weights, shapes: Shapes) -> set[str]:
    """The arrays of a head that is stored although the model ties it to the embeddings."""
    paths = [
        name.removesuffix("weight")
        for name in weights.keys() - shapes
        if name.endswith("lm_head.weight")
    ]
    return {name for name in weights if name.startswith(tuple(paths))}


def drop_spare_head(weights: Weights, shapes: Shapes) -> None:
    """Drop a stored head that repeats the embeddings. Any other stays, and counts as surplus."""
    spare = {name: name.rpartition(".")[2] for name in spare_head(weights, shapes)}
    for path in {name.rpartition(".")[0] for name in shapes} if spare else ():
        twins = {name: weights.get(f"{path}.{leaf}") for name, leaf in spare.items()}
        if all(
            a is not None and mx.array_equal(a, weights[name], stream=mx.cpu)
            for name, a in twins.items()
        ):
            for name in spare:
                del weights[name]
            return


def check(folder: ModelFolder, found: Shapes, expected: Shapes, what: str = "weights") -> None:
    for problem, names in (
        ("missing", expected.keys() - found.keys()),
        ("surplus", found.keys() - expected.keys()),
        ("misshapen", {name for name in found if found[name] != expected.get(name)}),
    ):
        if names:
            if problem == "surplus" and min(names).endswith("lm_head.weight"):
                if folder.adapter and folder.adapter.head == "untied":
                    raise DistqError(
                        f"The adapter changes the embeddings of {folder.name} and its head apart, "
                        "and mlx-lm always ties the two for this type. Train it with PEFT's "
                        "ensure_weight_tying=True."
                    )
                raise DistqError(
                    f"{folder.name} stores a head that differs from its embeddings, and mlx-lm "
                    "ties the two whatever tie_word_embeddings says. Give a model that ties them."
                )
            raise mismatch(folder, f"{len(names)} {problem} {what}, such as {min(names)}")


def mismatch(folder: ModelFolder, cause: str) -> DistqError:
    return DistqError(
        f"{folder.name} does not match its config.json, as mlx-lm reads that: {cause}. Download "
        "it again; if that does not help, mlx-lm's model lacks one of its settings."
    )


def _layouts(arrays: Weights, wanted: Shapes) -> Iterator[Weights]:
    yield from _prefixed(arrays)
    if restacked := experts.restacked(arrays, wanted):
        yield from _prefixed(restacked)


def _prefixed(arrays: Weights) -> Iterator[Weights]:
    for prefixes in _LAYOUTS:
        if not prefixes or any(name.startswith(next(iter(prefixes))) for name in arrays):
            # New handles, because a `sanitize` may update arrays in place.
            yield {_renamed(name, prefixes): array[...] for name, array in arrays.items()}


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
    return prefixes.get(old, "") + name.removeprefix(old)
