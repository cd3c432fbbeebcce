"""What ranks can do together, written for a cluster of one. `MpiCluster` adds the wire."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx

from distq.cluster.members import Member
from distq.cluster.transfers import Transfers

T = TypeVar("T")
Item = TypeVar("Item")
Arrays = dict[str, mx.array]

_TERMS_IN_A_SUM = 16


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

    @property
    def transferred_bytes(self) -> int:
        return 0

    @property
    def transfers(self) -> Transfers:
        raise NotImplementedError("One rank has nobody to write to.")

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
        """Sum float32 arrays by name, over this rank's terms and then over the ranks."""
        return self.sum_for(lambda _: range(self.size), terms)

    def sum_for(self, ranks: Callable[[str], Sequence[int]], terms: Iterable[Arrays]) -> Arrays:
        """As `all_sum`, but a sum goes only to the ranks that its name is for."""
        return _summed(terms)

    def all_sum_coarsely(self, terms: Iterable[Arrays]) -> Arrays:
        """As `all_sum`, but what travels has 16 bits. For gradients."""
        return _summed(terms)

    def all_gather(self, value: T) -> list[T]:
        """Each rank's small value, by rank."""
        return [value]

    def spread(self, work: Callable[[list[Item]], list[T]], items: Sequence[Item]) -> list[T]:
        """Deal the items out, run `work` on each rank's, and give every rank all the results."""
        mine = [index for index in range(len(items)) if self.owns(index)]
        done = dict(zip(mine, work([items[i] for i in mine]) if mine else [], strict=True))
        results = {index: one for theirs in self.all_gather(done) for index, one in theirs.items()}
        return [results[index] for index in range(len(items))]

    def share(self, arrays: Arrays) -> Arrays:
        """The arrays of all ranks, each of which gives its own under names of its own."""
        return _evaluated(arrays)

    def gather_rows(self, arrays: Arrays) -> Arrays:
        """Join the rows that each rank has made, in the order of the ranks."""
        shared = self.share({f"{self.rank} {name}": rows for name, rows in arrays.items()})
        parts = {name: [shared[f"{rank} {name}"] for rank in range(self.size)] for name in arrays}
        return _evaluated({name: mx.concatenate(rows) for name, rows in parts.items()})

    def carry(self, tree: Any, source: int, destination: int) -> Any:
        """Send a tree of arrays from one rank to another, which returns it."""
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

    def owner(self, item: int) -> int:
        """The rank that gets an item, such as a window. Items are dealt out in turn."""
        return owner_of(item, self.shares)

    def owns(self, item: int) -> bool:
        return self.owner(item) == self.rank


def owner_of(item: int, shares: tuple[int, ...]) -> int:
    turns = _turns(shares)
    return turns[item % len(turns)]


@functools.cache
def _turns(shares: tuple[int, ...]) -> list[int]:
    """List the ranks, each as often as its share, in an order that balances any run of items."""
    due = [((i + 0.5) / share, rank) for rank, share in enumerate(shares) for i in range(share)]
    return [rank for _, rank in sorted(due)]


def _evaluated(arrays: Arrays) -> Arrays:
    mx.eval(arrays)
    return arrays


def _summed(terms: Iterable[Arrays]) -> Arrays:
    """Add terms up in a cascade: a few terms make a sum, a few such sums the next, and so on.

    That keeps the error of a pairwise sum, with far fewer partial sums in memory.
    """
    levels: dict[str, list[mx.array | None]] = {}
    counts: dict[str, int] = {}
    for arrays in terms:
        for name, carried in arrays.items():
            sums, count = levels.setdefault(name, []), counts.get(name, 0) + 1
            counts[name] = count
            for level in itertools.count():
                sums += [None] * (level == len(sums))
                held = sums[level]
                carried = carried if held is None else held + carried
                count, left = divmod(count, _TERMS_IN_A_SUM)
                sums[level] = carried if left else None
                if left:
                    break
        names = list(arrays)
        del arrays  # so that a term's memory can become its sum's
        mx.eval([levels[name] for name in names])
    totals = {}
    for name in sorted(levels):
        totals[name] = functools.reduce(mx.add, (a for a in levels.pop(name) if a is not None))
    return _evaluated(totals)
