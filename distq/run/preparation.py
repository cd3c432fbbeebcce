"""From a job's settings to what it needs to start: its final settings, its plan and its text."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from distq.calibration.corpus import Corpus
from distq.calibration.drawing import TooLittleText
from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.plan import budget, fit, planning
from distq.plan.planning import Plan
from distq.plan.sharing import Begun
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
    found = [_Found.of(job, source, cluster) for job in jobs]
    asked, texts = [one.asked for one in found], [one.text for one in found if one.text]
    kept = (text.facts["recipe"] for text in texts if "recipe" in text.facts)
    recipe: dict[str, Any] = next(kept, {})
    if chooses := asked[0].time is not None and not recipe:
        recipe = budget.spend(asked, source, None, cluster)
    planned = _planned(found, recipe, source, cluster)

    timing.take()
    by_shape = {corpus.windows.shape: corpus for corpus in map(windows.recalled, texts)}
    if chooses:
        try:
            corpus = windows.draw(planned[0][0], source, cluster, report)
        except TooLittleText as error:
            report(Info(f"The text has only {error.tokens:,} tokens, so the time is spent anew."))
            recipe = budget.spend(asked, source, error.tokens, cluster)
            planned = _planned(found, recipe, source, cluster)
        else:
            by_shape[corpus.windows.shape] = corpus

    prepared: list[Prepared] = []
    for one, (settings, plan) in zip(found, planned, strict=True):
        job, shape = one.job, (plan.work.windows, plan.length)
        if not (one.text or shape in by_shape):
            by_shape[shape] = windows.draw(settings, source, cluster, report)
        corpus = windows.recalled(one.text) if one.text else by_shape[shape]
        others = [other.plan.work for other in prepared]
        plan = planning.fitted(plan, settings, source, corpus, one.shared, others, cluster, job.log)
        windows.announce(corpus, plan, job.log)
        text = None if one.text else windows.entry(corpus, recipe)
        claimed = settings, job.workspace, job.log, job.begun
        prepared.append(Prepared(*claimed, one.journal, plan, corpus, text))
    return prepared


@dataclass(frozen=True)
class _Found:
    """What an earlier run has left of one size. asked: the settings as it began, with no --fit."""

    job: Claimed
    asked: QuantizeSettings
    journal: Journal
    shared: Begun | None
    text: Entry | None

    @staticmethod
    def of(job: Claimed, source: TracedModel, cluster: Cluster) -> "_Found":
        asked = fingerprint.as_begun(job.settings, job.begun.job, source.folder, job.log)
        asked = fit.resolved(asked, source, cluster, job.log)
        reads_exactly = source.folder.adapter is None
        journal = Journal(job.workspace, job.begun.root, reads_exactly, cluster, job.log)
        if asked.restart:
            return _Found(job, asked, journal, None, None)
        return _Found(job, asked, journal, journal.begun(), journal.resume("text"))


def _planned(
    found: list[_Found], recipe: dict[str, Any], source: TracedModel, cluster: Cluster
) -> list[tuple[QuantizeSettings, Plan]]:
    planned = []
    for one in found:
        settings, log = budget.followed(one.asked, recipe, one.job.log), one.job.log
        plan = planning.make_plan(settings, source, cluster, log, one.shared, len(found))
        planned.append((settings, plan))
    planning.require_disk_space([plan.forecast for _, plan in planned])
    return planned
