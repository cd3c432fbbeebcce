"""What ranks can do together, written for a cluster of one. `MpiCluster` adds the wire."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from distq.cluster.members import Member

T = TypeVar("T")
Arrays = dict[str, mx.array]

# Each piece costs a column loop, so few rows make few pieces.
_WORTH_HALVING, _LEAST_PIECE, _MOST_PIECES = 72, 512, 16
_INT16_TOP = 2**15 - 1


@dataclass(frozen=True)
class Link:
    """seconds: the latency, one way."""

    bytes_per_second: float
    seconds: float


class Cluster:
    """Every rank must call these methods in the same order. Results come back evaluated."""

    rank = 0
    size = 1
    activity = "the start"
    shares: tuple[int, ...] = (1,)  # of the work, by rank
    sent_bytes = 0
    backend = "mpi"

    @functools.cached_property
    def members(self) -> list[Member]:
        return self.all_gather(Member.here())

    def name_of(self, rank: int) -> str:
        return f"rank {rank} on {self.members[rank].host}"

    def note(self, activity: str) -> None:
        """Say what this rank is doing, in case it is lost."""
        self.activity = activity

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. All ranks get its result, or its DistqError."""
        return work()

    def lead_arrays(self, work: Callable[[], Arrays]) -> Arrays:
        """As `lead`, for arrays, which arrive bit for bit."""
        return _evaluated(work())

    def all_sum(self, terms: Iterable[Arrays]) -> Arrays:
        """Sum float32 arrays by name, over this rank's terms and then over the ranks.

        The sum is kept in float64, so how the terms were dealt out does not show in the float32
        result. One differing bit would flip a rounding, and then the rest of the model's.
        """
        sums: dict[str, np.ndarray] = {}
        for arrays in terms:
            mx.eval(arrays)
            for name, array in arrays.items():
                if name not in sums:
                    sums[name] = np.zeros(array.shape)
                sums[name] += np.asarray(array)
        self._add_other_ranks(sums)
        return {name: mx.array(sums.pop(name).astype(np.float32)) for name in sorted(sums)}

    def all_sum_coarsely(self, terms: Sequence[Arrays], count: int) -> Arrays:
        """As `all_sum`, in 16 bits, for gradients. count: the terms on all ranks together.

        Each term is put on an integer grid that all share, so again their order does not show.
        """
        peaks = [{name: mx.abs(a).max() for name, a in term.items() if a.size} for term in terms]
        mx.eval(terms, peaks)
        mine = [{name: float(peak) for name, peak in term.items()} for term in peaks]
        greatest: dict[str, float] = {}
        for of_term in itertools.chain(*self.all_gather(mine)):
            for name, peak in of_term.items():
                greatest[name] = float(np.maximum(greatest.get(name, 1e-30), peak))  # keeps NaN
        units = {name: peak / max(_INT16_TOP // count - 1, 1) for name, peak in greatest.items()}
        sums: dict[str, np.ndarray] = {}
        for term in terms:
            steps = {n: mx.round(term[n] / units[n]).astype(mx.int16) for n in term if n in units}
            mx.eval(steps)
            for name, array in steps.items():
                sums[name] = sums.get(name, np.int16(0)) + np.asarray(array)
        self._add_other_ranks(sums)
        return _evaluated({name: mx.array(sums[name]) * units[name] for name in sorted(sums)})

    def _add_other_ranks(self, sums: dict[str, np.ndarray]) -> None:
        """There are none."""

    def all_gather(self, value: T) -> list[T]:
        """Each rank's small value, by rank."""
        return [value]

    def share(self, arrays: Arrays) -> Arrays:
        """The arrays of all ranks, each of which gives its own under names of its own."""
        return _evaluated(arrays)

    def gather_rows(self, arrays: Arrays) -> Arrays:
        """Join the rows that each rank has made from its `pieces`."""
        shared = self.share({f"{self.rank} {name}": rows for name, rows in arrays.items()})
        parts = {name: [shared[f"{rank} {name}"] for rank in range(self.size)] for name in arrays}
        return _evaluated({name: mx.concatenate(rows) for name, rows in parts.items()})

    def carry(self, tree: Any, source: int, destination: int) -> Any:
        """The source rank's tree of arrays, on the destination rank. No other is involved."""
        return tree

    def within(self, ranks: Sequence[int], work: Callable[["Cluster"], T]) -> T:
        """Run `work` on these ranks, 0 among them. All get rank 0's result or its DistqError.

        Fewer than all start on MPI, since MLX's other transports cannot be split.
        """
        return work(self)

    def use_backend(self, name: str) -> None:
        """Choose MLX's transport for the collectives that follow."""

    def all_fail_too(self) -> bool:
        """After an error: whether every rank met one, so that all can exit in order."""
        return True

    def abort(self, status: int) -> None:
        """End the other ranks, which may be waiting for this one."""

    def leave(self) -> None:
        """Wait for the others, before the process exits."""

    def measure_link(self) -> Link | None:
        """This rank's link to rank 0."""
        return None

    def pieces(self, count: int) -> list[slice]:
        """This rank's pieces of `count` rows, which are contiguous. It may have none.

        The cuts are the same for any number of ranks, since a matmul's last bits depend on them.
        """
        wanted = max(count // _LEAST_PIECE, 2 if count >= _WORTH_HALVING else 1)
        total = min(count, _MOST_PIECES, 2 ** int(math.log2(wanted)))
        first, last = (
            math.floor(total * sum(self.shares[:rank]) / sum(self.shares) + 0.5)
            for rank in (self.rank, self.rank + 1)
        )
        return [slice(count * i // total, count * (i + 1) // total) for i in range(first, last)]

    def owner(self, item: int) -> int:
        """Windows and candidates are dealt out in turn."""
        return owner_of(item, self.shares)

    def owns(self, item: int) -> bool:
        return self.owner(item) == self.rank


def owner_of(item: int, shares: tuple[int, ...]) -> int:
    turns = _turns(shares)
    return turns[item % len(turns)]


@functools.cache
def _turns(shares: tuple[int, ...]) -> list[int]:
    """Each rank as often as its share says, spread so that any run of items is balanced."""
    due = [((i + 0.5) / share, rank) for rank, share in enumerate(shares) for i in range(share)]
    return [rank for _, rank in sorted(due)]


def _evaluated(arrays: Arrays) -> Arrays:
    mx.eval(arrays)
    return arrays
