"""Round a checkpoint's source again, to the checkpoint's own layout, before it is trained.

Training keeps the codes, so it cannot undo what plain rounding lost, or rounding on little text.
One pass of `quantize` does, in far less time. Every rank runs this.
"""

import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import mlx.core as mx
import numpy as np

from distq import job as quantization
from distq.calibration.corpus import Corpus, window_length
from distq.calibration.locating import data_identity
from distq.cluster import Cluster
from distq.evaluate.scores import Scores
from distq.events import Info, Listener, Notice, ignore
from distq.methods.weights import Weights
from distq.parallel.weights import SharedModel
from distq.plan import budget, planning, text
from distq.plan.announcement import duration
from distq.plan.planning import Plan
from distq.run import resume, start
from distq.run.journal import Entry, Journal
from distq.run.output import Finished, Output
from distq.run.pace import Pace
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.settings.improve import ImproveSettings
from distq.settings.job import JobSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.training.judge import Judge
from distq.training.preparation import Training
from distq.training.result import PassText
from distq.training.subject import Subject

# Of the time that is left. The rest is for the text and the scores, which the pass's plan omits.
_FOR_THE_PASS = 0.9
_MORE_TEXT = 3  # times that of the last pass; with less, the gain is near the noise of a new draw


@dataclass(frozen=True)
class Rounded:
    """What a pass made. scores: on the judge's windows. text: what it was fitted on."""

    job: Training
    journal: Journal
    parts: list[str]
    scores: Scores
    text: Corpus

    def arrays(self) -> Iterator[Weights]:
        """On rank 0: a part at a time, in the types that the checkpoint's files have."""
        held, replaced = self.job.models.checkpoint.files.open(), self.job.contents.replaced
        for part in self.parts:
            made = self.journal.load(part).arrays
            yield {name: made[name].astype(held[name].dtype) for name in made.keys() & replaced}

    def discard(self) -> None:
        shutil.rmtree(self.journal.workspace.folder, ignore_errors=True)


@dataclass(frozen=True)
class Pass:
    """settings: with the preset and the windows that the time allows."""

    job: Training
    settings: QuantizeSettings
    journal: Journal
    deadline: float

    @property
    def source(self) -> SharedModel:
        return self.job.models.source

    @staticmethod
    def within(job: Training, seconds: float) -> "Pass | None":
        """The pass that was begun, or else the best one for so long, if one is worth making."""
        cluster, outer, contents = job.journal.cluster, job.journal.journal, job.contents
        if not contents.replaced or (last := PassText.of(job.record)) is None:
            return None
        workspace = Workspace(job.workspace.output, outer.workspace.folder / "pass")
        journal = Journal(workspace, outer.root, job.report)
        head = contents.layers.get(str(job.models.checkpoint.network.dataflow.head))
        settings = replace(
            _settings(job.found, job.settings, seconds),
            mlx_path=str(workspace.output),
            embed_bits=head.bits if head else 8,
            dtype=contents.dtypes.main,
        )
        deadline = time.monotonic() + settings.share_of_the_pass * (settings.seconds or 0)
        source, drawn = job.models.source, resume.recall(journal, "text", cluster)
        recipe = drawn.facts["recipe"] if drawn else _recipe(last, settings, source, job.report)
        return Pass(job, replace(settings, **recipe), journal, deadline) if recipe else None

    def noted(self, kept: bool) -> dict[str, Any]:
        """For the record's `training`, so that a later pass needs more text than this one."""
        last = PassText.of(self.job.record) or PassText()
        tokens = (self.settings.num_samples or 0) * self.job.plan.length
        data = self.source.cluster.lead(lambda: data_identity(self.settings)) if kept else last.data
        return {"pass_text": asdict(PassText(tokens, data))} | ({"pass": "kept"} if kept else {})

    def run(self, judge: Judge, report: Listener) -> Rounded:
        cluster, source = self.source.cluster, self.source
        cluster.lead(self.journal.workspace.make_folders)
        drawn = resume.once(self.journal, "text", lambda: self._draw(judge), cluster)
        fitted = Corpus.from_facts(np.array(drawn.arrays["windows"]), drawn.facts)
        windows = np.concatenate([fitted.windows, judge.windows])
        corpus = Corpus(fitted.name, windows, turns=judge.held_out.turns)
        settings = replace(self.settings, num_samples=len(fitted.windows))
        settings, pace = text.with_steps(settings, source, by_the_clock=True), Pace(self.deadline)
        plan = self._planned(settings, corpus)
        report(
            Info(
                f"Rounding the source again, with preset {settings.preset} and "
                f"{fitted.windows.size:,} tokens. That takes about "
                f"{duration(plan.forecast.pass_seconds)}."
            )
        )
        layout = plan.sharing.layout
        journal = replace(self.journal, runs=tuple(layout.runs(plan.work.depth).values()))

        def work(ranks: Cluster) -> Finished:
            budgets = start.set_up(plan, settings, source.network, ranks)
            given = source.on(ranks), [Output(plan, journal, report)], corpus
            return quantization.quantize(*given, *budgets, pace, report)[0]

        finished = cluster.within(layout.ranks, work)
        return Rounded(self.job, journal, finished.parts, finished.scores, fitted)

    def _draw(self, judge: Judge) -> Entry:
        count, cluster = self.settings.num_samples or 0, self.source.cluster
        all_text = replace(self.job.text, calibrated="")  # new codes owe nothing to the last pass
        lot = cluster.lead(lambda: all_text.lot(0, count, judge.marks, ""))
        recipe = {"preset": self.settings.preset, "num_samples": count}
        return Entry({"windows": mx.array(lot.windows[:count])}, lot.facts() | {"recipe": recipe})

    def _planned(self, settings: QuantizeSettings, corpus: Corpus) -> Plan:
        """With each layer's precision as the checkpoint has it, which no flags could say."""
        source, cluster, contents = self.source, self.source.cluster, self.job.contents
        earlier = resume.recall(self.journal, "layout", cluster)
        begun = resume.begun_with(earlier) if earlier else None
        plan = planning.make_plan(settings, source, ignore, begun, 1)
        planning.require_disk_space([plan.forecast])
        plan = planning.fitted(plan, settings, source, corpus, begun, [], ignore)
        precisions = replace(
            plan.precisions,
            layers=contents.layers,
            precise=contents.dtypes.wide,
            kept=contents.exact,
        )
        plan = replace(plan, precisions=precisions, baseline_bits=None)
        resume.save(self.journal, "layout", resume.choices_of(plan), cluster)
        return plan


def announce(found: Subject, given: ImproveSettings, source: SharedModel, report: Listener) -> None:
    """Say what pass a job would begin with, as far as that shows without the weights."""
    last = PassText.of(found.record) if found.record else PassText()
    if last is None or found.folder.quantization.get("mode", "affine") != "affine":
        return
    settings = _settings(found, given, given.seconds)
    if recipe := _recipe(last, settings, source, report):
        tokens = recipe["num_samples"] * _length(settings, source)
        proviso = ", if the checkpoint is in its basis" * (found.record is None)
        report(
            Info(
                f"Before that, a pass rounds the source again{proviso}, with preset "
                f"{recipe['preset']} and {tokens:,} tokens."
            )
        )


def _recipe(
    last: PassText, settings: QuantizeSettings, source: SharedModel, report: Listener
) -> dict[str, Any]:
    """The preset and the windows of a pass. Empty if none is to be made."""
    fewest = math.ceil(_MORE_TEXT * last.tokens / _length(settings, source))
    if fewest > budget.most_windows(settings, source, settings.bits):
        return {}
    # New codes would forget the text that the user chose, and no held-out text would show that.
    if last.data and source.cluster.lead(lambda: data_identity(settings)) != last.data:
        report(Notice("The codes stay as they are, since they were fitted to other --data."))
        return {}
    recipe, needed = budget.affordable([settings], source, fewest or None)
    if not recipe:
        lack = "more --max-memory"
        if needed is not None:
            advised = duration(budget.MARGIN * needed / _FOR_THE_PASS)
            lack = f"{advised} of --time that is still unspent"
        report(Notice(f"The codes stay as they are. Rounding them on more text needs {lack}."))
    return recipe


def _length(settings: QuantizeSettings, source: SharedModel) -> int:
    return window_length(source.folder, settings.sequence_length, DEFAULT_LENGTH)


def _settings(found: Subject, given: JobSettings, seconds: float) -> QuantizeSettings:
    """Those of a job that costs as much as the pass."""
    shared = {one.name: getattr(given, one.name) for one in fields(JobSettings)}
    shared["time"] = f"{max(round(_FOR_THE_PASS * seconds), 1)}s"
    return QuantizeSettings(
        **shared,
        model=found.source.name,
        bits=found.folder.quantization["bits"],
        group_size=found.folder.quantization["group_size"],
        uniform=True,
    )
