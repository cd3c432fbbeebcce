"""Judge new weights on held-out text, and let them replace the checkpoint if they are better."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from distq.calibration import overlap
from distq.calibration.corpus import Corpus
from distq.evaluate import wording
from distq.evaluate.quality import Quality, summarize, worst_verdict
from distq.evaluate.scores import Scores
from distq.events import Info
from distq.methods.weights import Weights
from distq.sources.locating import locate
from distq.training import result
from distq.training.course import Course, objection
from distq.training.preparation import Training
from distq.training.result import Improved

_BAR = 20  # characters, for the KL at the start


@dataclass(frozen=True)
class Judge:
    """held_out: the text that gives the figures. windows: its own, and then a second kind's.

    kinds: of each window. marks: of them all.
    """

    job: Training
    held_out: Corpus
    windows: np.ndarray
    kinds: list[str]
    marks: str

    @staticmethod
    def of(job: Training) -> "Judge":
        texts = [text for name in ("held-out", "second-kind") if (text := job.journal.text(name))]
        corpora, marks = zip(*texts, strict=True)
        windows = np.concatenate([corpus.windows for corpus in corpora if corpus.windows.size])
        kinds = [k for one in corpora for k in one.kinds or [one.name] * len(one.windows)]
        return Judge(job, corpora[0], windows, kinds, overlap.joined(*marks))

    def quality(self, scores: Scores) -> Quality:
        own = Scores(scores.windows[: len(self.held_out.windows)], compared=True)
        found, kls = summarize(own, (), self.held_out.turns), self._kls(scores)
        verdict = worst_verdict([found.kl, *kls.values()], found.replies)
        return replace(found, kl_by_text=kls, verdict=verdict)

    def opening(self, course: Course) -> str:
        start = f"a held-out KL of {(course.curve[0] if course.steps else course.best).kl:.4f}"
        if not course.steps:
            return f"Training starts from {start}. If it stops, the same command carries on."
        return (
            f"Training carries on after {wording.duration(course.seconds)} and {course.tokens:,} "
            f"tokens, which took {start} to {course.best.kl:.4f}."
        )

    def objection(self, scores: Scores, best: Scores, course: Course) -> str | None:
        """Why these scores are not to replace the best, if there is a reason."""
        given = len(self.held_out.windows), self.kinds, course.untrained.kl_by_text
        return objection(scores, best, *given, self.held_out.turns)

    def checked(
        self,
        scores: Scores,
        against: str | None,
        course: Course,
        arrays: Iterable[Weights],
        marks: str,
    ) -> Course:
        """against: the `objection`. arrays: those that were scored, for rank 0 to read.

        marks: of the text that they have seen.
        """
        job, course = self.job, course.checked(self.quality(scores), kept=not against)
        if not against:
            job.journal.cluster.lead(lambda: self._keep(scores, course, arrays, marks))
        kl = course.curve[-1].kl
        share = np.nan_to_num(kl / max(course.curve[0].kl, 1e-12), nan=2, posinf=2)
        job.report(
            Info(
                f"{wording.duration(course.seconds):>8} {course.tokens:>11,} tokens  held-out KL "
                f"{kl:.4f} {'#' * round(_BAR * min(share, 1.25)):<{_BAR}} "
                f"{f'not kept: {against}' if against else 'kept'}"
            )
        )
        return course

    def result(self, best: Scores, course: Course, ended: str) -> Improved:
        return Improved(
            checkpoint=str(self.job.workspace.output),
            source=self.job.found.source.name,
            seconds=round(course.seconds, 1),
            rounded_again=self.job.record.training.get("pass") == "kept",
            tokens=course.best.tokens - course.lost,
            kl_before=course.curve[0].kl,
            held_out=self.held_out.identity(),
            quality=self.quality(best),
            curve=course.curve,
            ended=ended,
        )

    def _kls(self, scores: Scores) -> dict[str, float]:
        return summarize(scores, self.kinds, self.held_out.turns).kl_by_text

    def _keep(
        self, scores: Scores, course: Course, arrays: Iterable[Weights], trained: str
    ) -> None:
        job, marks = self.job, overlap.joined(self.job.found.marks, self.marks, trained)
        record = result.with_figures(job.record, self.result(scores, course, ""), marks)
        output = locate(str(job.workspace.output))
        result.write(output, arrays, record, job.workspace, job.settings.trust_remote_code)
