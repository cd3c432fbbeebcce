"""The journal as all ranks see it: the steps that are done, and what the job began with."""

import copy
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple, replace
from pathlib import Path

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Listener, Notice
from distq.plan.layouts import Layout
from distq.plan.planning import Plan
from distq.plan.sharing import Begun
from distq.run.entries import Damaged, Entries, Entry, Header, unresumable
from distq.run.fingerprint import Fingerprint
from distq.run.workspace import Workspace
from distq.settings import Precision


class Journal:
    """Steps form a chain, so one that is redone differently takes its successors with it.

    root, tip: digests of the job, and of it with all steps so far. A note hangs on either, and
    nothing is built on it.
    reads_exactly: all ranks must get the same bits from the source. Merging an adapter need not.
    """

    def __init__(
        self,
        workspace: Workspace,
        root: str,
        reads_exactly: bool,
        cluster: Cluster,
        report: Listener,
    ) -> None:
        self.workspace, self._entries = workspace, Entries(workspace)
        self._cluster, self._report = cluster, report
        self.root = self.tip = root
        self._built_on: dict[str, str] = {}
        self._sources: dict[str, str] = {}
        self._reads_exactly = reads_exactly

    def on(self, cluster: Cluster) -> "Journal":
        """For some of the ranks, with the same rank 0."""
        moved = copy.copy(self)
        moved._cluster = cluster
        return moved

    def begun(self) -> Begun | None:
        """How an earlier run shared the job out, which shapes the result."""
        if (note := self.read_note("layout", self.root)) is None:
            return None
        facts, tuned = note.facts, note.facts["experts_tuned"]
        if "cuts" not in facts:  # earlier releases had none
            return Begun(Layout((), (), (), 0), 0, sys.maxsize, tuned)
        ranks, shares, cuts = (tuple(facts[key]) for key in ("ranks", "shares", "cuts"))
        layout = Layout(ranks, shares, cuts, facts["scouts"])
        return Begun(layout, facts["launched"], facts["experts_measured"], tuned)

    def begin(self, job: Fingerprint, plan: Plan, restart: bool) -> tuple[Plan, Fingerprint]:
        """Note the plan's choices that shape the result. An earlier run's precisions hold."""
        if restart:
            self._cluster.lead(self.workspace.clear)
        sharing, precisions = plan.sharing, plan.precisions
        earlier = self.read_note("layout", self.root)
        if earlier and (layers := earlier.facts.get("layers")):
            layers = {path: Precision(*fields) for path, fields in layers.items()}
            precise = precisions.precise - {f"{path}.weight" for path in layers}
            dtype = earlier.facts["dtype"]
            precisions = replace(precisions, layers=layers, dtype=dtype, precise=precise)
        job = job | {"parallel": "blocks" if sharing.layout.cuts else "data"}
        self._cluster.lead(lambda: self._entries.write_header(Header(job, self.root)))
        facts = asdict(sharing.layout) | {
            "launched": len(plan.machines),
            "experts_measured": sharing.experts_measured,
            "experts_tuned": sharing.experts_tuned,
            "layers": {path: astuple(precision) for path, precision in precisions.layers.items()},
            "dtype": precisions.dtype,
        }
        self.write_note("layout", Entry(facts=facts), self.root)
        return replace(plan, precisions=precisions), job

    def branches(self, cuts: Iterable[int]) -> dict[int, "Journal"]:
        """By its first block, a chain for each run. Runs do not build on one another."""
        chains = {0: copy.copy(self)}
        for cut in cuts:
            chains[cut] = copy.copy(self)
            chains[cut].tip = _digest(self.tip, f"from block {cut}")
        return chains

    def merge(self, branches: Iterable["Journal"]) -> None:
        self.tip = functools.reduce(_digest, (branch.tip for branch in branches))

    def check_source(self, part: str, found: str) -> None:
        """Note the checksum of a part's source, or refuse to go on from a source that has changed.

        The fingerprint only samples the source's files, since reading them all takes minutes.
        """
        now, *others = self._cluster.all_gather(found)
        name = f"source-{part}"
        if (earlier := self.read_note(name, self.root)) is None:
            self.write_note(name, Entry(facts={"checksum": now}), self.root)
        elif earlier.facts["checksum"] != now:
            raise unresumable(self.workspace, f"the source's weights have changed, in {part}")
        self._sources[part] = now
        for rank, theirs in enumerate(others, 1):
            self.check_copy(part, theirs, self._cluster.name_of(rank))

    def check_copy(self, part: str, theirs: str, who: str) -> None:
        if theirs != self._sources[part] and self._reads_exactly:
            raise DistqError(
                f"In {part}, {who} read other weights than rank 0. Remove that host's own copy of "
                "the source, and repeat the command."
            )

    def file_of(self, name: str) -> Path:
        return self._entries.file_of(name)

    def resume(self, name: str) -> Entry | None:
        """The next step's result, if an earlier run recorded it."""
        entry = self.read_note(name, self.tip)
        return entry and self._passed(entry)

    def record(self, name: str, entry: Entry) -> Entry:
        """Keep the next step's result. Returns it, or rank 0's if that differs."""
        entry = self._agreed(name, entry)
        self.write_note(name, entry, self.tip)
        return self._passed(entry)

    def read_note(self, name: str, after: str) -> Entry | None:
        self._built_on[name] = after
        return self._shared(lambda: self._read(name, after))

    def has_note(self, name: str, after: str) -> bool:
        self._built_on[name] = after
        return self._cluster.lead(lambda: self._read(name, after) is not None)

    def write_note(self, name: str, entry: Entry, after: str) -> None:
        self._built_on[name] = after
        self._cluster.lead(lambda: self._entries.write(name, entry, after))

    def _passed(self, entry: Entry) -> Entry:
        self.tip = _digest(self.tip, entry.checksum)
        return entry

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
            return self._entries.read(name, after)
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


def _digest(before: str, step: str) -> str:
    return hashlib.sha256(f"{before} {step}".encode()).hexdigest()
