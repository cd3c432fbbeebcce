"""The settings of `distq quantize`, and its presets."""

import dataclasses
import re
from dataclasses import dataclass

from distq.errors import UsageError
from distq.settings.checks import (
    flag,
    parse_duration,
    parse_size,
    require_at_least,
    require_one_of,
    require_text,
)
from distq.settings.gates import GateSettings
from distq.settings.job import JobSettings
from distq.settings.sizes import parse_sizes

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
PARALLEL_MODES = ("auto", "data", "blocks")
BACKENDS = ("mpi", "ring", "jaccl")
DTYPES = ("bfloat16", "float16", "float32")
DEFAULT_GROUP_SIZE, DEFAULT_LENGTH = 64, 512
DEFAULT_CONTEXT = 8192
# By the blocks' bits: about where a further bit buys as much in the tables as in the blocks.
_EMBED_BITS = {2: 4, 3: 4, 4: 5, 5: 6, 6: 6, 8: 8}


@dataclass(frozen=True, order=True)
class Precision:
    """How one layer is stored. mode: affine, or one of `FLOAT_MODES`."""

    bits: int
    group_size: int
    mode: str = "affine"

    def __str__(self) -> str:
        affine = f"{self.bits} bits in groups of {self.group_size}"
        return affine if self.mode == "affine" else self.mode


FLOAT_MODES = {
    one.mode: one
    for one in (Precision(4, 32, "mxfp4"), Precision(4, 16, "nvfp4"), Precision(8, 32, "mxfp8"))
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The stages that run. A preset is a recipe; a flag of the same name overrides a field.

    range_search is clipping, compensation GPTQ, correction asymmetric calibration, sensitivity the
    output Fisher, and anneal_steps are ADMM's.
    """

    rotation: bool = False
    awq: bool = False
    range_search: bool = False
    compensation: bool = False
    correction: bool = False
    sensitivity: bool = False
    anneal_steps: int = 0
    tesseraq_steps: int = 0
    distill_steps: int = 0

    @property
    def needs_statistics(self) -> bool:
        stages = self.awq, self.range_search, self.compensation, self.correction, self.anneal_steps
        return any(stages)

    @property
    def follows_source(self) -> bool:
        """Whether blocks are fitted on the source's stream, as no stage needs another."""
        return not (self.correction or self.tesseraq_steps)


# AWQ's scales gain nothing beside GPTQ, and change the basis that adapters rely on.
_FAST = Recipe(range_search=True, compensation=True, correction=True)
_AWQ = Recipe(awq=True, range_search=True)
_BALANCED = dataclasses.replace(_FAST, sensitivity=True, anneal_steps=24, tesseraq_steps=4)
PRESETS = {
    "nearest": Recipe(),
    "fast": _FAST,
    "balanced": _BALANCED,
    "best": dataclasses.replace(_BALANCED, anneal_steps=48, tesseraq_steps=16, distill_steps=24),
    "awq": _AWQ,
    "tesseraq": dataclasses.replace(_AWQ, tesseraq_steps=5000),
}
_MIXING = ("balanced", "best")  # the others take no gradients, or are their papers' methods
# From 6 bits up so little is lost that the default leaves out the stages that take longest.
_LIGHTER = {6: _FAST, 8: dataclasses.replace(_FAST, correction=False)}


def held_out_of(windows: int) -> int:
    """How many more windows judge a job that is fitted on so many."""
    return min(max(2, windows // 8), 64)  # further ones would cost time, and change no choice


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings(JobSettings, GateSettings):
    """One `distq quantize` job. Fields match the flags; None leaves the choice to distq."""

    model: str
    mlx_path: str = "mlx_model"
    preset: str = "balanced"
    bits: int = 4
    uniform: bool | None = None
    group_size: int | None = None
    mode: str = "affine"
    keep_mxfp4: bool | None = None
    embed_bits: int | None = None
    embed_group_size: int | None = None
    head_bits: int | None = None
    head_group_size: int | None = None
    layer_bits: tuple[str, ...] = ()
    target_bits: float | None = None
    target_size: str | None = None
    fit: str | None = None
    context: int = DEFAULT_CONTEXT
    sizes: str | None = None
    dtype: str | None = None
    num_samples: int | None = None
    rotation: bool | None = None
    awq: bool | None = None
    range_search: bool | None = None
    compensation: bool | None = None
    correction: bool | None = None
    sensitivity: bool | None = None
    anneal_steps: int | None = None
    tesseraq_steps: int | None = None
    distill_steps: int | None = None
    adapter_path: str | None = None
    text_only: bool = False
    allow_misreading: bool = False
    restart: bool = False
    upload_repo: str | None = None
    public: bool | None = None
    parallel: str = "auto"
    backend: str = "mpi"
    shares: str | None = None

    def __post_init__(self) -> None:
        require_one_of(self, PRESETS, "preset")
        require_one_of(self, BITS, "bits", "embed_bits", "head_bits")
        require_one_of(self, GROUP_SIZES, "group_size", "embed_group_size", "head_group_size")
        require_one_of(self, DTYPES, "dtype")
        require_at_least(self, 0, "tesseraq_steps", "distill_steps", "target_bits")
        require_at_least(self, 0, "anneal_steps")
        require_one_of(self, PARALLEL_MODES, "parallel")
        require_one_of(self, BACKENDS, "backend")
        require_one_of(self, ("affine", *FLOAT_MODES), "mode")
        require_at_least(self, 1, "num_samples", "context")
        require_text(self, "model", "mlx_path", "adapter_path", "upload_repo")
        self.check_job()
        self.check_gates()
        self._check_size()
        if self.public is not None and self.upload_repo is None:
            raise UsageError("--public says who may see a repository. Add --upload-repo.")
        _ = self.pins, self.target_bytes(1), self.pinned_shares
        _ = self.seconds, self.fit_bytes, self.each_size

    def _check_size(self) -> None:
        fields = ("target_bits", "target_size", "fit", "sizes")
        given = [flag(field) for field in fields if getattr(self, field) is not None]
        given += [f"--mode {self.mode}"] * (self.mode != "affine")
        if self.uniform and (self.target_bits or self.target_size or self.fit):
            raise UsageError(f"{given[0]} chooses each layer's bits. Drop it, or --uniform.")
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} both set the size. Give only one.")
        for field in ("bits", "group_size") if self.mode != "affine" else ():
            value, fixed = getattr(self, field), getattr(FLOAT_MODES[self.mode], field)
            if value not in (fixed, getattr(QuantizeSettings, field), DEFAULT_GROUP_SIZE):
                raise UsageError(
                    f"--mode {self.mode} always has {flag(field)} {fixed}. Drop that flag."
                )

    @property
    def each_size(self) -> dict[str, "QuantizeSettings"]:
        """By its name, the job for each of `sizes`. Their folders are yet to be named."""
        found = parse_sizes(self.sizes, FLOAT_MODES) if self.sizes is not None else {}
        return {name: dataclasses.replace(self, sizes=None, **one) for name, one in found.items()}

    @property
    def seconds(self) -> float | None:
        return None if self.time is None else parse_duration(self.time, "--time")

    @property
    def fit_bytes(self) -> int | None:
        """A Mac's memory is sold in powers of 1024, though it is written as GB."""
        if self.fit is None:
            return None
        parse_size(self.fit, "--fit")
        return parse_size(re.sub("(?i)([kmgt])i?b?", r"\1i", self.fit), "--fit")

    @property
    def pinned_shares(self) -> tuple[int, ...] | None:
        if self.shares is None:
            return None
        if not re.fullmatch(r"[1-9]\d?(, ?[1-9]\d?)*", self.shares, re.ASCII):
            raise UsageError(
                f"--shares {self.shares} is not a number from 1 to 99 for each rank. "
                "Write it like 2,1,1."
            )
        return tuple(map(int, self.shares.split(",")))

    @property
    def pins(self) -> list[tuple[str, int]]:
        """--layer-bits as (pattern, bits)."""
        pins = [entry.rpartition("=")[::2] for entry in self.layer_bits]
        for entry, (pattern, bits) in zip(self.layer_bits, pins, strict=True):
            if not pattern.strip() or bits.strip() not in map(str, BITS):
                raise UsageError(
                    f"--layer-bits {entry} is not PATTERN=BITS with 2, 3, 4, 5, 6 or 8 bits. "
                    "Write it like '*.v_proj=6'."
                )
        return [(pattern.strip(), int(bits)) for pattern, bits in pins]

    def target_bytes(self, weights: int) -> int | None:
        """The most that a model of so many weights may store, if a target is set."""
        if self.target_size is not None:
            return parse_size(self.target_size, "--target-size")
        return None if self.target_bits is None else int(self.target_bits * weights / 8)

    @property
    def needs_calibration(self) -> bool:
        return self.recipe != Recipe(rotation=self.recipe.rotation) or self.allocates

    @property
    def share_of_the_pass(self) -> float:
        """Of --time. Training gets the rest, and gains far more at 2 bits than above."""
        if not self.trains:
            return 0.95
        return 0.6 if self.bits == 2 else 0.85

    @property
    def trains(self) -> bool:
        """Whether distillation follows the pass."""
        return bool(self.recipe.distill_steps or (self.time and self.distill_steps is None))

    @property
    def has_target(self) -> bool:
        """Whether a size is asked for in place of --bits."""
        return self.target_bytes(1) is not None or self.fit is not None

    @property
    def allocates(self) -> bool:
        """Whether distq chooses each layer's precision: for a target, or the size of --bits."""
        mixes = self.preset in _MIXING if self.uniform is None else not self.uniform
        return self.has_target or (mixes and self.bits < max(BITS) and self.mode == "affine")

    @property
    def recipe(self) -> Recipe:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        overrides = {name: value for name, value in given.items() if value is not None}
        is_light = self.preset == "balanced" and not self.has_target
        preset = _LIGHTER.get(self.block_precision.bits * is_light, PRESETS[self.preset])
        return dataclasses.replace(preset, **overrides)

    def keeps(self, bits: int) -> bool:
        """Whether a source's own values of so many bits stay as they are."""
        roomy = self.block_precision.bits >= bits and not self.has_target
        return roomy if self.keep_mxfp4 is None else self.keep_mxfp4

    @property
    def held_out_samples(self) -> int:
        return held_out_of(self.num_samples or 128)

    @property
    def usual_group_size(self) -> int:
        return self.group_size or DEFAULT_GROUP_SIZE

    @property
    def block_precision(self) -> Precision:
        return FLOAT_MODES.get(self.mode) or Precision(self.bits, self.usual_group_size)

    @property
    def embed_precision(self) -> Precision:
        bits = self.embed_bits or _EMBED_BITS[self.block_precision.bits]
        return Precision(bits, self.embed_group_size or self.usual_group_size)

    @property
    def head_precision(self) -> Precision:
        embed = self.embed_precision
        return Precision(self.head_bits or embed.bits, self.head_group_size or embed.group_size)
