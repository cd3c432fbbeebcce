"""From a job's settings to what it needs to start: its final settings, its plan and its text."""

from collections.abc import Hashable
from dataclasses import dataclass

from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.plan import budget, fit, planning
from distq.plan.planning import Plan
from distq.run import fingerprint, timing, windows
from distq.run.entries import Entry
from distq.run.journal import Journal
from distq.run.log import RunLog
from distq.run.size import Size
from distq.run.start import Start
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.tracing.model import TracedModel


@dataclass(frozen=True)
class Claimed:
    """One size's output, which is this job's until it ends."""

    settings: QuantizeSettings
    workspace: Workspace
    log: RunLog
    begun: Start


@dataclass(frozen=True)
class Prepared(Claimed):
    """text: the journal's entry for the corpus, unless it has that already."""

    journal: Journal
    plan: Plan
    corpus: Corpus
    text: Entry | None

    @property
    def common(self) -> Hashable:
        """Sizes that agree in this can be made in one pass over the source."""
        plan, layout = self.plan, self.plan.sharing.layout
        probed = (
            plan.recipe.awq,
            plan.recipe.needs_statistics,
            plan.recipe.rotation and plan.work.may_rotate,
        )
        alone = self.workspace.output if layout.by_blocks else None
        return layout, alone, probed, plan.train, self.corpus.identity().sha256

    def begin(self, cluster: Cluster) -> Size:
        journal = self.journal.on(cluster)
        plan, job = journal.begin(self.begun.job, self.plan, self.settings.restart)
        if self.text:
            journal.record("text", self.text)
        self.log.start(self.settings, plan.forecast, cluster)
        return Size(job, plan, journal, journal, self.log)


def prepare(
    jobs: list[Claimed], source: TracedModel, cluster: Cluster, report: Listener
) -> list[Prepared]:
    """Every size is planned before any text is read or any weight downloaded."""
    journals = [
        Journal(job.workspace, job.begun.root, source.folder.adapter is None, cluster, job.log)
        for job in jobs
    ]
    restart = jobs[0].settings.restart
    earlier = [None if restart else journal.begun() for journal in journals]
    texts = [None if restart else journal.resume("text") for journal in journals]
    asked = [
        fingerprint.as_begun(job.settings, job.begun.job, source.folder, job.log) for job in jobs
    ]
    asked = [
        fit.resolved(one, source, cluster, job.log) for one, job in zip(asked, jobs, strict=True)
    ]
    kept = next((text.facts["recipe"] for text in texts if text and "recipe" in text.facts), None)

    drawn: dict[Hashable, Corpus] = {}
    most_tokens = None
    while True:
        recipe = (
            {}
            if asked[0].time is None
            else kept or budget.spend(asked, source, most_tokens, cluster)
        )
        settled = [
            budget.followed(one, recipe, job.log) for one, job in zip(asked, jobs, strict=True)
        ]
        plans = [
            planning.make_plan(one, source, cluster, job.log, begun, len(jobs))
            for one, job, begun in zip(settled, jobs, earlier, strict=True)
        ]
        planning.require_disk_space([plan.forecast for plan in plans])
        timing.take()
        keys = [(plan.work.train, plan.work.length) for plan in plans]
        drawn |= {
            key: windows.recalled(text) for key, text in zip(keys, texts, strict=True) if text
        }
        for key, one in zip(keys, settled, strict=True):
            if key not in drawn:
                found = windows.draw(
                    one, source, "num_samples" in recipe and not most_tokens, cluster, report
                )
                if isinstance(found, int):
                    most_tokens = found
                    report(Info(f"The text has only {found:,} tokens, so the time is spent anew."))
                    break
                drawn[key] = found
        else:
            break

    prepared: list[Prepared] = []
    for job, one, journal, plan, key, begun, text in zip(
        jobs, settled, journals, plans, keys, earlier, texts, strict=True
    ):
        corpus, like = (
            windows.recalled(text) if text else drawn[key],
            [p.plan.work for p in prepared],
        )
        plan = planning.fitted(plan, one, source, corpus, begun, like, cluster, job.log)
        windows.announce(corpus, plan, job.log)
        entry = None if text else windows.entry(corpus, recipe)
        prepared.append(
            Prepared(one, job.workspace, job.log, job.begun, journal, plan, corpus, entry)
        )
    return prepared
