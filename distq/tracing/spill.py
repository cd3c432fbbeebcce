"""Arrays that wait their turn: in memory while there is room, and then on disk."""

import io
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import mlx.core as mx

from distq.cluster import wire
from distq.errors import temporary_files_in
from distq.tracing.trees import State, arrays_of


@dataclass
class Budget:
    """room: the bytes that all its maps may still hold in memory. folder: for the rest."""

    room: int
    folder: str | None = None

    def take(self, size: int) -> bool:
        fits = size <= self.room
        self.room -= size * fits
        return fits

    def give_back(self, sizes: Mapping[int, int]) -> None:
        self.room += sum(sizes.values())


@dataclass(frozen=True)
class _Spilled:
    offset: int


class SpillMap(Mapping[int, State]):
    """Trees of arrays by number. Its file has no name, so not even a crash leaves it behind."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._items: dict[int, State | _Spilled] = {}
        self._sizes: dict[int, int] = {}
        self._file: io.BufferedRandom | None = None
        weakref.finalize(self, budget.give_back, self._sizes)

    def offer(self, key: int, tree: State) -> bool:
        """Keep a tree, still unevaluated, only if it fits in memory."""
        self.budget.room += self._sizes.pop(key, 0)
        self._items.pop(key, None)
        size = sum(array.nbytes for array in {id(a): a for a in arrays_of(tree)}.values())
        if kept := self.budget.take(size):
            self._items[key], self._sizes[key] = tree, size
        return kept

    def put(self, key: int, tree: State) -> None:
        mx.eval(arrays_of(tree))
        if not self.offer(key, tree):
            self.spill(key, tree)

    def spill(self, key: int, tree: State) -> None:
        with temporary_files_in(self.budget.folder):
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self.budget.folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._items[key] = _Spilled(self._file.seek(0, os.SEEK_END))
            wire.dump(tree, self._file)
            self._file.flush()

    def __getitem__(self, key: int) -> State:
        item = self._items[key]
        if not isinstance(item, _Spilled):
            return item
        assert self._file is not None
        self._file.seek(item.offset)
        return wire.load(self._file)

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
