"""What a job will store: each layer's precision, and the size that results."""

import fnmatch
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from distq.checkpoint import swift
from distq.errors import DistqError, UsageError
from distq.methods.affine import layer_bytes
from distq.methods.allocation import Option, allocate
from distq.settings import BITS, GROUP_SIZES, Precision, QuantizeSettings, Recipe
from distq.settings.quantize import FLOAT_MODES
from distq.sources.folder import ModelFolder
from distq.sources.weights import Dtypes
from distq.tracing.network import Layer, Network

_SIDE_LAYER_BITS = 8  # position tables, routers and the like: small, and much depends on them
_HANDICAPS = {32: 1.25}  # on KL, by group size: groups of 32 are reported to decode 7 to 14% slower
_SLIGHT_SHARE = 0.005
Costs = dict[str, dict[Precision, float]]  # by path, the expected KL at each precision


@dataclass(frozen=True)
class Precisions:
    """layers: by path, for the layers to quantize. notes: where they deviate, and why.

    choices: by path, what allocation may still choose from.
    plain: those layers at --bits, whose size they share unless there is a target.
    precise: parameters that stay in float32, as the model asks or as the source has them.
    carried_bytes: of weights that are copied whole, such as a vision tower's.
    twice: layers that are stored a second time, under another name.
    counts_all: whether a target counts those two, as a size does, and bits a weight do not.
    raised: by the flag that would lift it, the bytes that a rule of mlx-lm's model adds.
    kept: layers that keep the source's own few-bit values.
    """

    layers: dict[str, Precision]
    head: str | None
    dtype: str
    notes: dict[str, str]
    choices: dict[str, list[Precision]]
    plain: dict[str, Precision]
    precise: frozenset[str] = frozenset()
    carried_bytes: int = 0
    twice: frozenset[str] = frozenset()
    counts_all: bool = True
    raised: dict[str, int] = field(default_factory=dict)
    kept: frozenset[str] = frozenset()

    @property
    def of_the_language_model(self) -> "Precisions":
        return replace(self, carried_bytes=0, twice=frozenset())

    @property
    def dtypes(self) -> Dtypes:
        return Dtypes(self.dtype, self.precise)

    @property
    def _counted(self) -> "Precisions":
        return self if self.counts_all else self.of_the_language_model

    def stored_bytes(self, network: Network) -> int:
        return self.carried_bytes + sum(self.bytes_of(name, network) for name in network.shapes)

    def bytes_of(self, name: str, network: Network, precision: Precision | None = None) -> int:
        dtype = "float32" if name in self.precise else self.dtype
        precision = precision or self.layers.get(_layer(name))
        size = layer_bytes(math.prod(network.shapes[name]), precision, dtype)
        return 2 * size if _layer(name) in self.twice else size

    def keeping_wide(
        self, wide: Set[str], network: Network, settings: QuantizeSettings
    ) -> "Precisions":
        """With the source's float32 tensors left so, but for large layers and pinned ones."""
        pins = _pinned_bits(network, settings)
        spared = {
            path
            for path in self.layers
            if f"{path}.weight" in wide and path not in pins and _is_slight(network, path)
        }
        layers = {path: one for path, one in self.layers.items() if path not in spared}
        return replace(
            self,
            layers=layers,
            choices={path: one for path, one in self.choices.items() if path in layers},
            notes=self.notes | dict.fromkeys(sorted(spared), "float32, as in the source"),
            precise=self.precise
            | {n for n in wide & network.shapes.keys() if _layer(n) not in layers},
        )

    def calibrates_head(self, network: Network, recipe: Recipe) -> bool:
        """Whether the head gets a Hessian. For a tied one at 8 bits that seldom pays."""
        if self.head not in self.layers or not recipe.needs_statistics:
            return False
        stands_out = self.layers[self.head].bits < 8 or (
            self.commonest.bits == 8 and recipe.follows_source
        )
        return network.layers[self.head].kind == "linear" or stands_out

    def guessed(self, target: int | None, network: Network) -> "Precisions":
        """What allocation would choose if every weight mattered equally."""
        if not self.choices:
            return self
        costs = {
            path: {
                p: math.prod(network.layers[path].shape) * p.group_size**0.4 / 4**p.bits
                for p in precisions
            }
            for path, precisions in self.choices.items()
        }
        return replace(self, layers=self.layers | self.choose(target, costs, network))

    @property
    def commonest(self) -> Precision:
        return Counter(self.layers.values()).most_common(1)[0][0]

    @property
    def leanest(self) -> "Precisions":
        smallest = {path: min(options, key=_smallness) for path, options in self.choices.items()}
        return replace(self, layers=self.layers | smallest)

    def check_reaches(self, target: int, network: Network) -> None:
        lean = self.leanest
        if lean._counted.stored_bytes(network) > target:
            language, least = (p.stored_bytes(network) for p in (lean.of_the_language_model, lean))
            bits = math.ceil(8000 * language / network.weight_count) / 1000
            raise UsageError(
                f"That target cannot be reached: with the layers that are pinned, the least is "
                f"--target-bits {bits}, or --target-size {math.ceil(least / 1e3) / 1e3}MB."
            )

    def choose(self, target: int | None, costs: Costs, network: Network) -> dict[str, Precision]:
        """Make every choice that is open. Small groups decode more slowly, so must clearly pay."""
        counted = self._counted

        def size(path: str, precision: Precision) -> int:
            return counted.bytes_of(f"{path}.weight", network, precision)

        def cost(path: str, precision: Precision) -> float:
            return costs.get(path, {}).get(precision, 0) * _HANDICAPS.get(precision.group_size, 1)

        options = {
            path: [Option(size(path, p), cost(path, p), p) for p in precisions]
            for path, precisions in self.choices.items()
        }
        fixed = counted.stored_bytes(network) - sum(size(p, self.layers[p]) for p in options)
        weights = {path: math.prod(network.layers[path].shape) for path in self.layers}
        pinned = {path: one for path, one in self.layers.items() if path not in options}
        plain = sum(size(path, self.plain[path]) for path in options)
        chosen = allocate(options, plain if target is None else target - fixed, weights, pinned)
        even = {path: self.plain[path] for path in options}
        kl, even_kl = (sum(itertools.starmap(cost, one.items())) for one in (chosen, even))
        return even if target is None and even_kl <= kl else chosen


def choose_precisions(
    network: Network,
    settings: QuantizeSettings,
    folder: ModelFolder,
    exact: Mapping[str, Precision],
) -> Precisions:
    """exact: by path, the precisions in which the source's own values can be kept."""
    dtype = settings.dtype or folder.declared_dtype
    head, pins = network.dataflow.head, _pinned_bits(network, settings)
    allocates, plain = settings.allocates, {}
    precisions, notes, choices, raised = {}, {}, {}, Counter[str]()
    kept = {p: one for p, one in _kept(network, settings, exact).items() if p not in pins}
    for path, layer in network.layers.items():
        (wanted, free), width = _wanted(network, path, head, settings), layer.shape[-1]
        sizes = [size for size in GROUP_SIZES if width % size == 0]
        if not sizes:
            notes[path] = f"not quantized: no group size divides its width of {width}"
            continue
        if path in network.dataflow.exposed:
            notes[path] = "not quantized: the model reads its weight directly"
            continue
        if swift.needs_plain(folder.config, path) and path not in pins:
            notes[path] = "not quantized, so that both mlx-lm and MLX Swift read it as it is"
            continue
        if path in kept:
            precisions[path] = kept[path]
            continue
        if (asked := _asked_bits(network, path)) == 0 and path not in pins:
            notes[path] = "not quantized, as the model asks"
            continue
        if asked and asked > wanted.bits and path not in pins and not _is_slight(network, path):
            pattern = path if layer.part is None else f"*.{network.local_name(path)}"
            added = math.prod(layer.shape) * (asked - wanted.bits) // 8
            raised[f"--layer-bits '{pattern}={wanted.bits}'"] += added * (not (allocates and free))
        asked_for = wanted.bits
        if asked:
            wanted = replace(wanted, bits=max(asked, wanted.bits))
            free = free and not _is_slight(network, path)
        if wanted in FLOAT_MODES.values() and path not in pins:
            precisions[path] = wanted
            continue
        if wanted.mode != "affine":  # other bits are asked for, which only the affine mode has
            wanted = Precision(wanted.bits, settings.usual_group_size)
        fit = max(size for size in sizes if size <= wanted.group_size)
        precisions[path] = Precision(pins.get(path, wanted.bits), fit)
        if allocates and free and path not in pins:
            sizes, plain[path] = [fit] if settings.group_size else sizes, Precision(asked_for, fit)
            choices[path] = [Precision(bits, size) for bits in BITS for size in sizes]
        if path not in choices and fit != wanted.group_size:
            notes[path] = f"groups of {fit}: {wanted.group_size} does not divide {width}"
    if not precisions:
        raise DistqError(
            f"No layer of {settings.model} has a width that 32 divides and a form that MLX can "
            "quantize. Give another model."
        )
    if not settings.has_target and all(plain[p] == min(choices[p], key=_smallness) for p in plain):
        precisions, choices = precisions | plain, {}  # no layer has a bit to give
    casts = getattr(network.model, "cast_predicate", None) or bool  # not a decay rate, say
    precise = (
        name for name in network.shapes if _layer(name) not in precisions and not casts(name)
    )
    return Precisions(
        precisions,
        head,
        dtype,
        notes,
        choices,
        plain,
        frozenset(precise),
        counts_all=settings.target_bits is None,
        raised=+raised,
        kept=frozenset(kept.keys() & precisions),
    )


def _kept(
    network: Network, settings: QuantizeSettings, exact: Mapping[str, Precision]
) -> dict[str, Precision]:
    """Rounding few-bit values again only loses, so by default only a smaller job does that."""
    if settings.keep_mxfp4 and not exact:
        raise UsageError(
            f"{settings.model} has no MXFP4 or INT4 values to keep, or an adapter changes them. "
            "Drop --keep-mxfp4."
        )
    layers = {p: one for p, one in network.layers.items() if one.part is not None and p in exact}
    return {
        path: exact[path]
        for path, layer in layers.items()
        if settings.keeps(exact[path].bits) and not _is_router(network, layer)
    }


def _asked_bits(network: Network, path: str) -> int | None:
    """What mlx-lm's model wants for a layer: 0 for unquantized, or None if it has no wish."""
    predicate = getattr(network.model, "quant_predicate", None)
    wish = predicate(path, network.modules[path]) if predicate else True
    if isinstance(wish, dict):  # one with a mode only describes the maker's own release
        return wish.get("bits") if wish.get("mode", "affine") == "affine" else None
    return None if wish else 0


def _is_slight(network: Network, path: str) -> bool:
    """Whether a layer is a router, or so small that the model's wish for more bits always holds."""
    layer = network.layers[path]
    in_all_blocks = math.prod(layer.shape) * (1 if layer.part is None else network.depth)
    return _is_router(network, layer) or in_all_blocks < _SLIGHT_SHARE * network.weight_count


def _pinned_bits(network: Network, settings: QuantizeSettings) -> dict[str, int]:
    """Where patterns overlap, the last one holds."""
    pinned: dict[str, int] = {}
    for pattern, bits in settings.pins:
        paths = [path for path in network.layers if fnmatch.fnmatchcase(path, pattern)]
        if not paths:
            names = ", ".join(p for p, layer in network.layers.items() if layer.part in (None, 0))
            raise UsageError(f"--layer-bits {pattern} matches no layer. Layers are named: {names}")
        pinned |= dict.fromkeys(paths, bits)
    return pinned


def _wanted(
    network: Network, path: str, head: str | None, settings: QuantizeSettings
) -> tuple[Precision, bool]:
    """A layer's precision by the flags, and whether a size target may choose another."""
    layer = network.layers[path]
    embed_free = (settings.embed_bits or settings.embed_group_size) is None
    head_free = embed_free and (settings.head_bits or settings.head_group_size) is None
    if layer.part is not None and not _is_router(network, layer):
        return settings.block_precision, layer.kind != "table"
    if path == head:
        return _tied(settings) if layer.kind == "table" else settings.head_precision, head_free
    if layer.kind == "table" and (head is None or layer.shape[0] >= network.layers[head].shape[0]):
        return settings.embed_precision, embed_free
    return Precision(_SIDE_LAYER_BITS, settings.usual_group_size), False


def _is_router(network: Network, layer: Layer) -> bool:
    """A linear with one output for each of its block's experts."""
    return layer.kind == "linear" and any(
        (other.kind, other.part, other.shape[0]) == ("experts", layer.part, layer.shape[0])
        for other in network.layers.values()
    )


def _smallness(precision: Precision) -> tuple[int, int]:
    return precision.bits, -precision.group_size


def _tied(settings: QuantizeSettings) -> Precision:
    """One table is both embeddings and head, so either pair of flags sets it."""
    for name, given in (
        ("bits", {settings.embed_bits, settings.head_bits}),
        ("group-size", {settings.embed_group_size, settings.head_group_size}),
    ):
        if len(given - {None}) > 1:
            raise UsageError(
                f"{settings.model} uses one table for embeddings and head, so --embed-{name} "
                f"and --head-{name} cannot differ. Give only one of them."
            )
    return settings.head_precision


def _layer(name: str) -> str:
    return name.removesuffix(".weight")
