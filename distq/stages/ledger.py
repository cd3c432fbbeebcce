"""The journal as all ranks see it: a step is recalled if it was done, else done and recorded."""

import copy
import hashlib
from collections.abc import Callable

from distq.checkpoint.journal import Damaged, Entry, Journal
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Notice


class Ledger:
    """Steps form a chain, so one that is redone differently takes its successors with it."""

    def __init__(self, journal: Journal, root: str, cluster: Cluster, report: Listener) -> None:
        self._journal, self._cluster, self._report = journal, cluster, report
        self.root = self.tip = root
        self._built_on: dict[str, str] = {}

    def on(self, cluster: Cluster) -> "Ledger":
        """For some of the ranks, with the same rank 0."""
        moved = copy.copy(self)
        moved._cluster = cluster
        return moved

    def step(self, name: str, work: Callable[[], Entry]) -> tuple[Entry, bool]:
        """The step's result, equal on every rank, and whether it was recalled."""
        recalled = self.recall(name, self.tip)
        entry = recalled or self._agreed(name, work())
        if recalled is None:
            self.record(name, entry, self.tip)
        self.tip = hashlib.sha256(f"{self.tip} {entry.checksum}".encode()).hexdigest()
        return entry, recalled is not None

    def recall(self, name: str, after: str) -> Entry | None:
        self._built_on[name] = after
        return self._shared(lambda: self._read(name, after))

    def record(self, name: str, entry: Entry, after: str) -> None:
        self._built_on[name] = after
        self._cluster.lead(lambda: self._journal.write(name, entry, after))

    def load(self, name: str) -> Entry:
        """A step of this run, on every rank."""
        entry = self._shared(lambda: self.load_here(name))
        assert entry is not None
        return entry

    def load_here(self, name: str) -> Entry:
        """A step of this run, on rank 0 alone."""
        entry = self._read(name, self._built_on[name])
        if entry is None:
            raise DistqError(
                f"The journal lost its entry for {name} during this run. "
                "Check the disk, then repeat the command to redo it."
            )
        return entry

    def _read(self, name: str, after: str) -> Entry | None:
        try:
            return self._journal.read(name, after)
        except Damaged:
            self._report(Notice(f"The journal's entry for {name} is damaged, and is discarded."))
            return None

    def _shared(self, produce: Callable[[], Entry | None]) -> Entry | None:
        """Rank 0's entry on every rank."""
        held: list[Entry] = []

        def facts() -> dict[str, object] | None:
            held.extend(filter(None, [produce()]))
            return held[0].facts if held else None

        shared = self._cluster.lead(facts)
        if shared is None:
            return None
        return Entry(self._cluster.lead_arrays(lambda: held[0].arrays), shared)

    def _agreed(self, name: str, entry: Entry) -> Entry:
        """Unlike chips may round differently. Carrying on from two results would mix them."""
        checksums = self._cluster.all_gather(entry.checksum)
        strays = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
        if not strays:
            return entry
        who = ", ".join(self._cluster.name_of(rank) for rank in strays)
        self._report(
            Notice(
                f"{who} got another result for {name} than rank 0, whose result all now use. "
                "If the hosts are alike, suspect that one's hardware."
            )
        )
        return self._shared(lambda: entry) or entry
