"""A job in numbers: all that its cost depends on, known without the weights."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from distq.methods import block_finetuning
from distq.plan.precisions import Precisions
from distq.settings import QuantizeSettings, Recipe
from distq.tracing.network import Network
from distq.tracing.window import Peaks

_LEAST_SURVEYED_WINDOWS, _LEAST_SURVEYED_TOKENS = 8, 2**13
_MOST_SURVEYED_TOKENS = 2**14  # they wait on disk at every block; twice as many under --time
_TOKENS_IN_A_BATCH = 2048
_COARSE_BITS = 5.2  # 4-bit codes, with their scales and biases


@dataclass(frozen=True)
class SetShape:
    """Layers that share an input. rows: of them all, for one expert.

    uses: input rows per token. experts: 0 for plain linears.
    """

    inputs: int
    rows: int
    layers: int
    uses: float
    experts: int

    @property
    def matrix(self) -> int:
        return self.inputs * self.rows

    @property
    def weights(self) -> int:
        return self.matrix * max(self.experts, 1)


BlockShape = tuple[SetShape, ...]


@dataclass(frozen=True, kw_only=True)
class Work:
    """blocks: how many there are of each shape. state: floats per token between two blocks.

    head: its rows and inputs, if it is a layer. calibrates_head: whether it gets statistics.
    outer_*: of what lies outside the blocks. float_bytes: of a source weight.
    largest_array: in bytes, of those that must be whole. window: its peaks, once measured.
    together: the windows in a batch. experts_in_a_run: see `Network`.
    outputs: how many checkpoints are made at once. compute_dtype: of passes through the model.
    may_rotate: its head is untied, and it loses enough for that to be worth the source's adapters.
    """

    blocks: Counter[BlockShape]
    state: int
    head: tuple[int, int]
    calibrates_head: bool
    weights: int
    outer_weights: int
    outer_stored_bytes: int
    stored_bytes: int
    language_bytes: int
    float_bytes: int
    group_size: int
    recipe: Recipe
    allocates: bool
    is_timed: bool
    train: int
    held_out: int
    length: int
    batch: int
    together: int
    experts_in_a_run: int
    is_tied: bool
    may_rotate: bool
    largest_array: int
    window: Peaks | None = None
    outputs: int = 1
    compute_dtype: str = "float32"

    @property
    def compute_bytes(self) -> int:
        return 4 if self.compute_dtype == "float32" else 2

    @property
    def depth(self) -> int:
        return self.blocks.total()

    @property
    def windows(self) -> int:
        return self.train + self.held_out

    @property
    def sampled(self) -> int:
        """The windows of a survey: an eighth of those for calibration, within bounds."""
        least = max(_LEAST_SURVEYED_WINDOWS, _LEAST_SURVEYED_TOKENS // self.length)
        most = _MOST_SURVEYED_TOKENS * (1 + self.is_timed) // self.length
        return min(self.train, max(least, min(self.train // 8, most)))

    @property
    def surveyed(self) -> int:
        """Windows that go through the source and back."""
        return self.sampled * (self.recipe.sensitivity or self.allocates)

    @property
    def takes_gradients(self) -> bool:
        return bool(self.surveyed or self.recipe.tesseraq_steps)

    def finetuning_steps(self, block: BlockShape) -> int:
        inputs = [] if any(one.experts for one in block) else [one.inputs for one in block]
        tokens = self.batch * self.length, self.train * self.length
        return block_finetuning.steps_of(self.recipe, inputs, *tokens)

    @property
    def window_bytes(self) -> int:
        return self.compute_bytes * self.length * self.state

    @property
    def experts(self) -> int:
        """In a layer."""
        return max((one.experts for block in self.blocks for one in block), default=0)

    @property
    def expert_weights(self) -> int:
        """In a block."""
        return max(sum(one.weights for one in block if one.experts) for block in self.blocks)

    @property
    def output_fisher_bytes(self) -> int:
        rows = sum(
            n * one.rows for block, n in self.blocks.items() for one in block if not one.experts
        )
        return 4 * rows * min(self.state, 1024) * self.recipe.sensitivity

    @property
    def block_weights(self) -> int:
        return sum(count * one.weights for block, count in self.blocks.items() for one in block)


def describe(
    network: Network,
    precisions: Precisions,
    settings: QuantizeSettings,
    length: int,
    float_bytes: int,
) -> Work:
    sets: dict[tuple[int | None, int], list[str]] = defaultdict(list)
    for path, (source, _) in network.dataflow.reads.items():
        sets[network.layers[path].part, source].append(path)
    blocks: list[list[SetShape]] = [[] for _ in range(network.depth)]
    for (part, _), paths in sets.items():
        if part is not None:
            first = network.layers[paths[0]]
            rows = sum(network.layers[path].shape[-2] for path in paths)
            experts = first.shape[0] * (first.kind == "experts")
            uses = network.dataflow.reads[paths[0]][1]
            blocks[part].append(SetShape(first.shape[-1], rows, len(paths), uses, experts))
    outer = [name for name in network.shapes if network.part_of(name) is None]
    outer_weights = sum(math.prod(network.shapes[name]) for name in outer)
    outer_bytes = sum(precisions.bytes_of(name, network) for name in outer)
    in_blocks = precisions.of_the_language_model.stored_bytes(network) - outer_bytes
    is_untied = precisions.head is not None and network.layers[precisions.head].kind == "linear"
    head = (1, 1) if precisions.head is None else network.layers[precisions.head].shape
    train = (settings.num_samples or 0) * settings.needs_calibration
    together = min(_TOKENS_IN_A_BATCH // length, max(train, settings.held_out_samples))
    return Work(
        blocks=Counter(map(tuple, blocks)),
        state=network.dataflow.state_floats,
        head=(head[0], head[1]),
        calibrates_head=precisions.calibrates_head(network, settings.recipe),
        weights=network.weight_count,
        outer_weights=outer_weights,
        outer_stored_bytes=outer_bytes,
        stored_bytes=precisions.stored_bytes(network),
        language_bytes=precisions.of_the_language_model.stored_bytes(network),
        float_bytes=float_bytes,
        group_size=precisions.commonest.group_size,
        recipe=settings.recipe,
        allocates=bool(precisions.choices),
        is_timed=settings.time is not None,
        train=train,
        held_out=settings.held_out_samples,
        length=length,
        batch=min(settings.batch_size, max(train, 1)),
        together=1 if network.dataflow.window_axis is None else max(1, together),
        experts_in_a_run=network.experts_in_a_run,
        is_tied=precisions.head is not None and not is_untied,
        may_rotate=is_untied
        and 8 * in_blocks < _COARSE_BITS * (network.weight_count - outer_weights),
        largest_array=max(
            precisions.bytes_of(name, network)
            if network.holds_experts(name)
            else float_bytes * math.prod(shape)
            for name, shape in network.shapes.items()
        ),
    )
