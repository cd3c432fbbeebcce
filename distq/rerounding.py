"""Round a checkpoint's source again, to the checkpoint's own layout, before it is trained.

Training keeps the codes, so it cannot undo what plain rounding lost. One pass of `quantize` does,
in far less time. Every rank runs this.
"""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import mlx.core as mx
import numpy as np

from distq import job as quantization
from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.evaluate.scores import Scores
from distq.events import Info, Notice, ignore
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
from distq.settings.job import JobSettings
from distq.training.judge import Judge
from distq.training.preparation import Training

# Of the time that is left. The rest is for the text and the scores, which the pass's plan omits.
_FOR_THE_PASS = 0.9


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
        held = self.job.models.checkpoint.files.open()
        for part in self.parts:
            yield {n: a.astype(held[n].dtype) for n, a in self.journal.load(part).arrays.items()}

    def discard(self) -> None:
        shutil.rmtree(self.journal.workspace.folder, ignore_errors=True)


@dataclass(frozen=True)
class Pass:
    """settings: with the preset and the windows that the time allows."""

    job: Training
    settings: QuantizeSettings
    source: SharedModel
    journal: Journal
    deadline: float

    @staticmethod
    def within(job: Training, seconds: float) -> "Pass | None":
        """The pass that was begun, or else the best one for so long, if there is one."""
        cluster, outer = job.journal.cluster, job.journal.journal
        workspace = Workspace(job.workspace.output, outer.workspace.folder / "pass")
        journal, settings = Journal(workspace, outer.root, job.report), _settings(job, seconds)
        deadline = time.monotonic() + settings.share_of_the_pass * (settings.seconds or 0)
        given = settings.trust_remote_code, cluster, settings.spill_folder
        source = SharedModel(job.found.source, *given)
        source.fetch()
        if drawn := resume.recall(journal, "text", cluster):
            recipe = drawn.facts["recipe"]
        else:
            recipe, needed = budget.affordable([settings], source, most_text=1)
            if not recipe:
                job.report(Notice(_too_little(needed)))
                return None
        return Pass(job, replace(settings, **recipe), source, journal, deadline)

    def run(self, judge: Judge) -> Rounded:
        cluster, source, report = self.source.cluster, self.source, self.job.report
        cluster.lead(self.journal.workspace.make_folders)
        drawn = resume.once(self.journal, "text", lambda: self._draw(judge), cluster)
        fitted = Corpus.from_facts(np.array(drawn.arrays["windows"]), drawn.facts)
        windows = np.concatenate([fitted.windows, judge.windows])
        corpus = Corpus(fitted.name, windows, turns=judge.held_out.turns)
        settings = replace(self.settings, num_samples=len(fitted.windows))
        settings, pace = text.with_steps(settings, by_the_clock=True), Pace(self.deadline)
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
        lot = cluster.lead(lambda: self.job.text.lot(0, count, judge.marks, ""))
        recipe = {"preset": self.settings.preset, "num_samples": count}
        return Entry({"windows": mx.array(lot.windows[:count])}, lot.facts() | {"recipe": recipe})

    def _planned(self, settings: QuantizeSettings, corpus: Corpus) -> Plan:
        """With each layer's precision as the checkpoint has it, which no flags could say."""
        source, cluster, layout = self.source, self.source.cluster, self.job.layout
        earlier = resume.recall(self.journal, "layout", cluster)
        begun = resume.begun_with(earlier) if earlier else None
        plan = planning.make_plan(settings, source, ignore, begun, 1)
        planning.require_disk_space([plan.forecast])
        plan = planning.fitted(plan, settings, source, corpus, begun, [], ignore)
        precisions = replace(
            plan.precisions,
            layers=layout.layers,
            precise=layout.dtypes.wide,
            kept=layout.exact,
        )
        plan = replace(plan, precisions=precisions)
        resume.save(self.journal, "layout", resume.choices_of(plan), cluster)
        return plan


def _settings(job: Training, seconds: float) -> QuantizeSettings:
    """Those of a job that costs as much as the pass."""
    usual, layout = job.found.folder.quantization, job.layout
    head = layout.layers.get(str(job.models.checkpoint.network.dataflow.head))
    shared = {one.name: getattr(job.settings, one.name) for one in fields(JobSettings)}
    return QuantizeSettings(
        **shared,
        model=job.found.source.name,
        mlx_path=str(job.workspace.output),
        bits=usual["bits"],
        group_size=usual["group_size"],
        embed_bits=head.bits if head else 8,
        uniform=True,
        dtype=layout.dtypes.main,
        time=f"{max(round(_FOR_THE_PASS * seconds), 1)}s",
    )


def _too_little(needed: float | None) -> str:
    """needed: the least seconds of a pass, if it fits in memory."""
    lack = "more --max-memory"
    if needed is not None:
        lack = f"{duration(needed / _FOR_THE_PASS)} of --time that is still unspent"
    return f"The codes stay as they are. Rounding again would gain more, and needs {lack}."
