"""Plan the training of a checkpoint: each rank's run of blocks, its memory, and tokens an hour."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distq.backend import compute
from distq.errors import DistqError
from distq.events import Info, Notice, amount
from distq.methods.rounding import WEIGHTS_AT_ONCE
from distq.plan import sharing
from distq.plan.cost import Cost
from distq.plan.machines import Machine, slowest_link
from distq.tracing.model import TracedModel
from distq.tracing.network import Network, Splits
from distq.tracing.streams import LOGITS_AT_ONCE
from distq.tracing.window import Peaks

# Float32 for a variable, its average and Adam's two moments, and 16 bits for its start.
_BYTES_PER_VARIABLE = 18
_BYTES_PER_TUNED_WEIGHT = 14  # itself, its gradient, and its codes as they are expanded
_TOKENS_IN_A_BATCH = 2048
_ROUND_SECONDS, _MOST_IDLE = 180, 1 / 4  # the second, of a round


@dataclass(frozen=True)
class Trainee:
    """One rank. parts: from its first block to past its last. The head is part `depth`.

    room: for the checkpoint's arrays and for hidden states. spilled_bytes: what that cannot hold.
    source_bytes: of the copy of the source that it is sent, if it has none.
    """

    rank: int
    host: str
    parts: tuple[int, int]
    max_memory_bytes: int
    peak_bytes: int
    room: int
    spilled_bytes: int
    source_bytes: int

    @property
    def disk_bytes(self) -> int:
        return self.spilled_bytes + self.source_bytes


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """batch: the windows of a step. together: those that run at once. shares: of the source's.

    round_seconds: between two saves.
    """

    ranks: list[Trainee]
    shares: tuple[int, ...]
    tokens_an_hour: int
    round_seconds: float
    batch: int
    length: int
    together: int
    experts_tuned: int
    splits: Splits
    compute_dtype: str

    @property
    def runs(self) -> tuple[range, ...]:
        return tuple(range(*one.parts) for one in self.ranks)

    @property
    def step_seconds(self) -> float:
        return 3600 * self.batch * self.length / self.tokens_an_hour


@dataclass(frozen=True)
class Checkpoint:
    """What the cost of training depends on. stored_bytes: of its arrays. window: if measured."""

    network: Network
    stored_bytes: int
    group_size: int
    dtype: str
    window: Peaks | None = None

    def saved_bytes(self, exact: bool) -> int:
        """Of the trained arrays. exact: with Adam's state."""
        return 2 * self.network.weight_count // self.group_size * (2 + _BYTES_PER_VARIABLE * exact)

    def journal_bytes(self, exact: bool) -> int:
        """Two saves, and the checkpoint's next version."""
        return 2 * self.saved_bytes(exact) + self.stored_bytes


def plan(
    checkpoint: Checkpoint, source: TracedModel, machines: list[Machine], batch: int, length: int
) -> TrainingPlan:
    """Refuses a checkpoint of which rank 0 cannot train one block. Other such ranks sit out."""
    network, sizes = checkpoint.network, _Sizes.of(checkpoint, batch, length)
    spare = [machine.memory - sharing.overhead(machine) - sizes.least for machine in machines]
    if spare[0] < 0:
        needed = machines[0].memory - spare[0]
        raise DistqError(
            f"Training needs {amount(needed)} of memory on rank 0, which may use "
            f"{amount(machines[0].memory)}. Give it --max-memory {math.ceil(1.3 * needed / 1e6)}MB "
            "on a machine that has so much free, or lower --batch-size or --sequence-length."
        )
    able = tuple(rank for rank, room in enumerate(spare) if room >= 0)[: network.depth]
    shares, least = sharing.shares_of(machines, able, None), min(spare[rank] for rank in able)
    in_a_run = network.experts_in_a_run
    runs = min(-(-sizes.experts // in_a_run), 1 + least // 3 // max(sizes.tuned_run, 1))
    more, (rows, inputs) = max(runs - 1, 0) * sizes.tuned_run, sizes.head
    splits, taken = Splits.within(min(least - more, 2**34) // 3, 8 * rows * inputs, inputs)
    costs, ranks, seconds = [*sizes.blocks, sizes.at_head], [], []
    source_bytes, saved = _file_bytes(source), checkpoint.saved_bytes(exact=False)
    for place, run in enumerate(_runs([cost.flop for cost in costs], shares)):
        machine, blocks = machines[able[place]], len(run) - (network.depth in run)
        room = int(0.8 * (spare[able[place]] - more - taken))
        held = sizes.resident * blocks // network.depth
        held += blocks * (2 * (len(able) - place) - 1) * sizes.states
        peak = sharing.overhead(machine) + sizes.least + more + taken + min(held, room)
        where = able[place], machine.spills_to.host, (run.start, run.stop)
        sent = 0 if machine.has_source else source_bytes
        ranks.append(Trainee(*where, machine.memory, peak, room, max(held - room, 0), sent))
        seconds.append(sum(costs[run.start : run.stop], Cost()).seconds([machine.speed]))
    link = slowest_link([machines[rank] for rank in able])
    sending = 2 * sizes.states / link.bytes_per_second if link else 0
    step = max(*seconds, sending) + sizes.source.seconds([machines[r].speed for r in able])
    # Once a round, each rank reads the source, the pipeline fills, and rank 0 saves the weights.
    idle = (source_bytes + 4 * saved) / min(machines[rank].speed.host for rank in able)
    if link:
        idle += (len(able) - 1) * (max(seconds) + saved / len(able) / link.bytes_per_second)
    round_seconds = max(_ROUND_SECONDS, idle / _MOST_IDLE)
    return TrainingPlan(
        ranks=ranks,
        shares=shares,
        tokens_an_hour=max(1, int(3600 * (1 - idle / round_seconds) * batch * length / step)),
        round_seconds=round(round_seconds, 1),
        batch=batch,
        length=length,
        together=sizes.together,
        experts_tuned=max(runs, 1) * in_a_run,
        splits=splits,
        compute_dtype=compute.dtype_for(checkpoint.dtype, machines[0].speed.on_cpu),
    )


def in_words(planned: TrainingPlan, launched: int) -> Iterator[Info | Notice]:
    tokens, step = float(f"{planned.tokens_an_hour:.2g}"), planned.batch * planned.length
    yield Info(f"Training: about {tokens:,.0f} tokens an hour, in steps of {step:,}.")
    depth = planned.ranks[-1].parts[1] - 1
    for one in planned.ranks:
        blocks = f"blocks {one.parts[0]} to {min(one.parts[1], depth) - 1}"
        disk = f" Its disk holds {amount(one.spilled_bytes)} more." * bool(one.spilled_bytes)
        disk += f" It is sent the source, of {amount(one.source_bytes)}." * bool(one.source_bytes)
        yield Info(
            f"Rank {one.rank} on {one.host} trains {blocks}, in {amount(one.peak_bytes)} of "
            f"memory, of {amount(one.max_memory_bytes)}.{disk}"
        )
    for rank in sorted(set(range(launched)) - {one.rank for one in planned.ranks}):
        yield Notice(f"Rank {rank} sits training out: it lacks the memory, or no block is left.")


@dataclass(frozen=True)
class _Sizes:
    """Bytes, and the costs of one step.

    least: for one block, with all else on disk. tuned_run: more for each run of experts.
    resident: of all blocks, with their variables. states: of a step, between two blocks.
    """

    least: int
    tuned_run: int
    resident: int
    states: int
    experts: int
    head: tuple[int, int]
    together: int
    blocks: list[Cost]
    at_head: Cost
    source: Cost

    @staticmethod
    def of(checkpoint: Checkpoint, batch: int, length: int) -> "_Sizes":
        network, flow = checkpoint.network, checkpoint.network.dataflow
        tokens, depth, experts = batch * length, network.depth, 0
        dense, routed, used, outputs = ([0.0] * depth for _ in range(4))
        for path, layer in network.layers.items():
            if layer.part is not None:
                uses = flow.reads[path][1] if path in flow.reads else 1
                (routed if layer.kind == "experts" else dense)[layer.part] += math.prod(layer.shape)
                used[layer.part] += uses * math.prod(layer.shape[-2:])
                outputs[layer.part] += uses * layer.shape[-2]
                experts = max(experts, layer.shape[0] * (layer.kind == "experts"))
        rows, inputs = network.layers[flow.head].shape if flow.head else (1, 1)
        together = 1 if flow.window_axis is None else max(1, _TOKENS_IN_A_BATCH // length)
        together = min(batch, together)
        estimate = int(12 * length * (max(outputs) + 4 * flow.state_floats))
        window = together * (checkpoint.window.backward if checkpoint.window else estimate)
        a_weight = checkpoint.stored_bytes / network.weight_count
        held = a_weight + 2 * _BYTES_PER_VARIABLE / checkpoint.group_size
        weights = [one + other for one, other in zip(dense, routed, strict=True)]
        run = _BYTES_PER_TUNED_WEIGHT * max(routed) * network.experts_in_a_run / max(experts, 1)
        block = _BYTES_PER_TUNED_WEIGHT * max(dense) + run + 2 * held * max(weights) + window
        outer = network.weight_count - sum(weights)
        head = 3 * outer + 32 * min(LOGITS_AT_ONCE, tokens * rows)
        head += 10 * min(WEIGHTS_AT_ONCE, rows * inputs)
        forward = [
            Cost(2 * tokens * (matrix + length * flow.state_floats), 10 * tokens * out + 3 * count)
            for matrix, out, count in zip(used, outputs, weights, strict=True)
        ]
        logits = Cost(2 * tokens * rows * inputs, 12 * tokens * rows)
        return _Sizes(
            least=int(max(a_weight, 1) * outer + max(block, head)),
            tuned_run=int(run),
            resident=int(held * sum(weights)),
            states=4 * tokens * flow.state_floats,
            experts=experts,
            head=(rows, inputs),
            together=together,
            blocks=[replace(4 * cost, waits=8, python=0.01) for cost in forward],
            at_head=2 * logits,
            source=sum(forward, logits),
        )


def _file_bytes(source: TracedModel) -> int:
    """Until the files are here, a guess that is not too high."""
    with contextlib.suppress(DistqError):
        return sum(file.stat().st_size for file in source.folder.stored_files())
    return source.network.weight_count * 2 // (4 if source.folder.is_quantized else 1)


def _runs(work: list[float], shares: tuple[int, ...]) -> list[range]:
    """Consecutive parts for each rank, by its share of the work. Each has a block at least."""
    done, cuts = list(itertools.accumulate(work)), [0]
    for place, share in enumerate(itertools.accumulate(shares[:-1]), 1):
        aim, room = done[-1] * share / sum(shares), len(work) - (len(shares) - place)
        cuts.append(min(range(cuts[-1] + 1, room), key=lambda cut: abs(done[cut - 1] - aim)))
    return list(itertools.starmap(range, itertools.pairwise([*cuts, len(work)])))
