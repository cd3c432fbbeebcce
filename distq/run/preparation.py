"""From a job's settings to what it needs to start: its final settings, its plan and its text."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from distq.calibration.corpus import Corpus, Reader, window_length
from distq.calibration.drawing import TooLittleText
from distq.events import Info, Listener
from distq.plan import budget, fit, planning
from distq.plan import text as text_rule
from distq.plan.planning import Plan
from distq.plan.sharing import Begun
from distq.run import fingerprint, resume, timing
from distq.run.fingerprint import Fingerprint
from distq.run.journal import Entry, Journal
from distq.run.output import Output
from distq.run.start import Claimed
from distq.settings import QuantizeSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel


@dataclass(frozen=True)
class Prepared:
    """settings: as they hold in the end. text: the journal's entry for the corpus."""

    claim: Claimed
    settings: QuantizeSettings
    output: Output
    corpus: Corpus
    text: Entry

    @property
    def common(self) -> Hashable:
        """Outputs that agree in this can be made in one pass over the source."""
        plan, recipe = self.output.plan, self.output.plan.recipe
        probed = recipe.awq, recipe.needs_statistics, recipe.rotation and plan.work.may_rotate
        return plan.sharing.layout, probed, plan.train, self.corpus.identity().sha256

    @property
    def fingerprint(self) -> Fingerprint:
        cuts = self.output.plan.sharing.layout.cuts
        job, settings = self.claim.start.job, self.settings
        found = {
            "num_samples": settings.num_samples,
            "tesseraq_steps": settings.recipe.tesseraq_steps,
        }
        return job | ({} if "time" in job else found) | {"parallel": "blocks" if cuts else "data"}

    def begin(self) -> None:
        """On rank 0. Only now that the job is known to start does it touch an earlier journal."""
        journal = self.output.journal
        if self.settings.restart:
            journal.workspace.clear()
        journal.write_header(self.fingerprint)
        journal.write("layout", resume.choices_of(self.output.plan))
        journal.write("text", self.text)


def prepare(jobs: list[Claimed], source: TracedModel, report: Listener) -> list[Prepared]:
    """Plan every output, and only then read the text and download the weights."""
    cluster, journals = source.cluster, [Journal(j.workspace, j.start.root, j.log) for j in jobs]

    def earlier(name: str) -> list[Entry | None]:
        return [
            None if jobs[0].settings.restart else resume.recall(j, name, cluster) for j in journals
        ]

    begun = [resume.begun_with(one) if one else None for one in earlier("layout")]
    texts = earlier("text")
    asked = [
        fingerprint.as_begun(job.settings, job.start.job, source, job.log)
        if drawn
        else text_rule.resolved(job.settings, source)
        for job, drawn in zip(jobs, texts, strict=True)
    ]
    asked = [fit.resolved(one, source, job.log) for one, job in zip(asked, jobs, strict=True)]
    reports: list[Listener] = [job.log for job in jobs]
    recipes = (text.facts["recipe"] for text in texts if text and "recipe" in text.facts)
    recipe: dict[str, Any] = next(recipes, {})
    if chooses := asked[0].time is not None and not recipe:
        recipe = budget.spend(asked, source)
    plans = planned(asked, recipe, source, reports, begun)
    planning.require_disk_space([plan.forecast for _, plan in plans])
    timing.take()  # the log's times begin here

    by_shape = {text.arrays["windows"].shape: text for text in texts if text}
    if chooses and asked[0].num_samples is None:
        work = plans[0][1].work
        try:
            by_shape[work.windows, work.length] = _draw(plans[0][0], recipe, source, report)
        except TooLittleText as error:
            report(Info(f"The text has only {error.tokens:,} tokens, so the pass takes fewer."))
            count = error.tokens // work.length - work.held_out - 2
            usual = min(text_rule.windows_for(asked[0], source), work.train)
            recipe |= {"num_samples": max(count, usual)}
            plans = planned(asked, recipe, source, reports, begun)
    prepared: list[Prepared] = []
    for job, journal, own, before, (settings, plan) in zip(
        jobs, journals, texts, begun, plans, strict=True
    ):
        if not own and (shape := (plan.work.windows, plan.work.length)) not in by_shape:
            by_shape[shape] = _draw(settings, recipe, source, report)
        text = own or by_shape[shape]
        corpus = Corpus.from_facts(np.array(text.arrays["windows"]), text.facts)
        others = [other.output.plan.work for other in prepared]
        plan = planning.fitted(plan, settings, source, corpus, before, others, job.log)
        counts = f"{len(plan.train)} calibration and {len(plan.held_out)} held-out windows"
        length = "up to " * bool(corpus.windows.min() < 0) + str(corpus.windows.shape[1])
        job.log(Info(f"Text: {corpus.name}, {counts} of {length} tokens."))
        if own:
            done = cluster.lead(job.workspace.finished_blocks)
            job.log(Info(f"This job resumes: {done} of its {plan.work.depth} blocks are done."))
        job.log(Info("If this run stops, the same command carries on where it was."))
        journal = replace(journal, runs=tuple(plan.sharing.layout.runs(plan.work.depth).values()))
        prepared.append(Prepared(job, settings, Output(plan, journal, job.log), corpus, text))
    return prepared


def planned(
    asked: list[QuantizeSettings],
    recipe: dict[str, Any],
    source: TracedModel,
    reports: list[Listener],
    begun: list[Begun | None],
) -> list[tuple[QuantizeSettings, Plan]]:
    """Each output's settings and first plan. recipe: the settings that --time has chosen."""
    plans = []
    for one, report, before in zip(asked, reports, begun, strict=True):
        settings = budget.followed(one, recipe, source, report)
        plans.append((settings, planning.make_plan(settings, source, report, before, len(asked))))
    return plans


def read_corpus(
    settings: QuantizeSettings, folder: ModelFolder, report: Listener, tops_up: bool = True
) -> Corpus:
    """The windows that a job calibrates on, followed by those that it holds out."""
    length = window_length(folder, settings.sequence_length, DEFAULT_LENGTH)
    reader = Reader(folder, settings.trust_remote_code, report)
    if not settings.needs_calibration and settings.data is None:
        return reader.built_in(length)
    count = (settings.num_samples or 0) * settings.needs_calibration
    return reader.for_calibration(
        settings, count, length, settings.seed, settings.held_out_samples, tops_up
    )


@timing.timed("files")
def _draw(
    settings: QuantizeSettings, recipe: dict[str, Any], source: TracedModel, report: Listener
) -> Entry:
    """The journal's entry for the text. It keeps the recipe too, since the windows depend on it."""
    if settings.samples_the_model:
        source.fetch()  # its messages about damaged weights are clearer than the sampler's
    # Beyond the default amount, text that the user did not ask for is not worth its time.
    tops_up = (settings.num_samples or 0) <= text_rule.windows_for(settings, source)
    corpus = source.cluster.lead(lambda: read_corpus(settings, source.folder, report, tops_up))
    facts = corpus.facts()
    return Entry(
        {"windows": mx.array(corpus.windows)}, facts | ({"recipe": recipe} if recipe else {})
    )
