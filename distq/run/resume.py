"""Resume a job: every rank takes a finished step from rank 0's journal, or makes and records it."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import astuple

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Notice
from distq.methods.weights import Weights
from distq.plan.layouts import Layout
from distq.plan.planning import Plan
from distq.plan.sharing import Begun
from distq.run.journal import Entry, Journal, checksum, unresumable
from distq.run.output import Output
from distq.settings import Precision
from distq.tracing.model import Check, TracedModel


def once(journal: Journal, name: str, make: Callable[[], Entry], cluster: Cluster) -> Entry:
    """A step's result, which is made only if no earlier run has recorded it."""
    return recall(journal, name, cluster) or record(journal, name, make(), cluster)


def recall(journal: Journal, name: str, cluster: Cluster) -> Entry | None:
    return _from_rank_0(lambda: journal.read(name), cluster)


def load(journal: Journal, name: str, cluster: Cluster) -> Entry:
    """An entry that this run has already recalled or recorded."""
    entry = _from_rank_0(lambda: journal.load(name), cluster)
    assert entry is not None
    return entry


def save(journal: Journal, name: str, entry: Entry, cluster: Cluster) -> None:
    """Keep rank 0's entry, whatever the others have."""
    cluster.lead(lambda: journal.write(name, entry))


def record(journal: Journal, name: str, entry: Entry, cluster: Cluster) -> Entry:
    """Keep a result that every rank has made. If their chips differ, all go on with rank 0's."""
    save(journal, name, entry, cluster)
    checksums = cluster.all_gather(entry.checksum)
    if not (strays := [rank for rank, one in enumerate(checksums) if one != checksums[0]]):
        return entry
    who = ", ".join(map(cluster.name_of, strays))
    cause = f"{who} got another result for {name} than rank 0, whose result all now use."
    journal.report(Notice(f"{cause} If the hosts are alike, suspect that one's hardware."))
    return load(journal, name, cluster)


def _from_rank_0(read: Callable[[], Entry | None], cluster: Cluster) -> Entry | None:
    held: list[Entry] = []

    def facts() -> dict[str, object] | None:
        held.extend(filter(None, [read()]))
        return held[0].facts if held else None

    shared = cluster.lead(facts)
    return None if shared is None else Entry(cluster.lead_arrays(lambda: held[0].arrays), shared)


def source_check(outputs: list[Output], part: str, source: TracedModel) -> Check:
    """Return a check that fails if a part's weights have changed since the job began, or by rank.

    The fingerprint only samples the source's files, since reading them all takes minutes.
    """
    cluster, name = source.cluster, f"source-{part}"

    def check(arrays: Iterable[Weights]) -> None:
        now, *others = cluster.all_gather(checksum(arrays))
        copies = {cluster.name_of(rank): one for rank, one in enumerate(others, 1)}

        def on_rank_0() -> None:
            for journal in (output.journal for output in outputs):
                if (earlier := journal.read(name)) is None:
                    journal.write(name, Entry(facts={"checksum": now}))
                elif earlier.facts["checksum"] != now:
                    cause = f"the source's weights have changed, in {part}"
                    raise unresumable(journal.workspace, cause)
            require_same_source(journal, part, copies, source)

        cluster.lead(on_rank_0)

    return check


def require_same_source(
    journal: Journal, part: str, copies: dict[str, str], source: TracedModel
) -> None:
    """copies: by rank, the checksum of what it read. Unlike chips may merge an adapter unalike."""
    for who, theirs in copies.items() if source.folder.adapter is None else ():
        if theirs != journal.peek(f"source-{part}").facts["checksum"]:
            raise DistqError(
                f"In {part}, {who} read other weights than rank 0. Remove that host's own copy of "
                "the source, and repeat the command."
            )


def choices_of(plan: Plan) -> Entry:
    """The journal's "layout": what a plan has chosen that shapes the result, and so must hold."""
    sharing, layout = plan.sharing, plan.sharing.layout
    facts: dict[str, object] = {"ranks": layout.ranks, "shares": layout.shares, "cuts": layout.cuts}
    facts |= {
        "scouts": layout.leaders,
        "launched": len(plan.machines),
        "dtype": plan.precisions.dtype,
    }
    facts |= {"experts_measured": sharing.experts_measured, "experts_tuned": sharing.experts_tuned}
    facts |= {"gradient_windows": sharing.gradient_windows}
    layers = {path: astuple(precision) for path, precision in plan.precisions.layers.items()}
    return Entry(facts=facts | {"layers": layers})


def begun_with(choices: Entry) -> Begun:
    """The inverse of `choices_of`. The first releases kept only some of them."""
    facts, layout = choices.facts, Layout((), (), (), 0)
    if "cuts" in facts:
        ranks, shares, cuts = (tuple(facts[key]) for key in ("ranks", "shares", "cuts"))
        layout = Layout(ranks, shares, cuts, facts["scouts"])
    layers = {path: Precision(*fields) for path, fields in facts.get("layers", {}).items()}
    experts = facts.get("experts_measured", sys.maxsize), facts["experts_tuned"]
    at_once = *experts, facts.get("gradient_windows", 1)
    return Begun(layout, facts.get("launched", 0), *at_once, layers, facts.get("dtype"))
