"""Keep training's progress in a journal, so that a later run carries on with any ranks."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from distq.calibration.corpus import Corpus
from distq.calibration.locating import data_identity
from distq.checkpoint import places
from distq.cluster import Cluster
from distq.events import Listener
from distq.methods.distillation import Tuning
from distq.methods.weights import Weights
from distq.run import fingerprint, resume
from distq.run.journal import Entry, Journal
from distq.run.timing import timed
from distq.run.workspace import Workspace
from distq.settings.job import JobSettings
from distq.training.course import Course, Point
from distq.training.student import Student

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainingJournal:
    """An entry holds only for the same origin, text and windows. Any other is passed over."""

    journal: Journal
    cluster: Cluster

    @staticmethod
    def of(
        output: Path,
        origin: str,
        settings: JobSettings,
        cluster: Cluster,
        report: Listener,
        is_begun: bool,
    ) -> "TrainingJournal":
        """is_begun: the output is the one that earlier entries were made for. If not, they go."""
        folder = Workspace(output, places.training_folder(output))

        def begin() -> str:
            if not is_begun:
                shutil.rmtree(folder.folder, ignore_errors=True)
            folder.make_folders()
            text = data_identity(settings), settings.text_field
            windows = settings.sequence_length, settings.batch_size, settings.seed
            return fingerprint.digest({"version": FORMAT_VERSION, origin: [*text, *windows]})

        return TrainingJournal(Journal(folder, cluster.lead(begin), report), cluster)

    def course(self) -> Course | None:
        if (entry := resume.recall(self.journal, "training-course", self.cluster)) is None:
            return None
        course = Course(**entry.facts)
        return replace(course, curve=[Point(**one) for one in entry.facts["curve"]])

    def note(self, course: Course) -> None:
        resume.save(self.journal, "training-course", Entry(facts=asdict(course)), self.cluster)

    def text(self, name: str) -> tuple[Corpus, str] | None:
        """With its marks, which for a lot are also those of the lots before it."""
        if (entry := resume.recall(self.journal, f"training-{name}", self.cluster)) is None:
            return None
        facts, windows = entry.facts, np.array(entry.arrays.get("windows", ()), np.int32)
        return Corpus.from_facts(windows, facts), facts["marks"]

    def keep_text(self, name: str, corpus: Corpus, marks: str) -> tuple[Corpus, str]:
        facts = corpus.facts() | {"marks": marks}
        entry = Entry({"windows": mx.array(corpus.windows)} if corpus.windows.size else {}, facts)
        resume.save(self.journal, f"training-{name}", entry, self.cluster)
        return corpus, marks

    @timed("files")
    def save(self, student: Student, runs: tuple[range, ...], course: Course, exact: bool) -> None:
        """exact: with the optimiser's state, so that a resumed run gives the same bytes.

        That is ten times as much, and too much to send and write every few minutes for hours.
        """
        cluster = self.cluster
        for owner, index in _owners(runs):
            arrays = _arrays(student.tuning(index), exact) if owner == cluster.rank else {}
            entry = Entry(cluster.carry(arrays, owner, 0) or {})
            resume.save(self.journal, _name(index, course), entry, cluster)
        self.note(course)

    def restore(self, student: Student, runs: tuple[range, ...], course: Course) -> None:
        """A part that has no entry stays as the checkpoint has it."""
        cluster = self.cluster
        for owner, index in _owners(runs):
            entry = None if cluster.rank else self.journal.read(_name(index, course))
            arrays = cluster.carry(entry.arrays if entry else {}, 0, owner)
            if owner == cluster.rank and arrays:
                student.keep(index, _tuning(arrays, student.tuning(index).tops, course.steps))

    def stored(self, parts: int, course: Course) -> Iterator[Weights]:
        """On rank 0: each part's trained arrays, as the checkpoint is to hold them."""
        for index in range(parts):
            yield _group(self.journal.load(_name(index, course)).arrays, "stored")

    def drop_weights(self) -> None:
        """On rank 0."""
        for file in self.journal.workspace.folder.glob("training-part-*"):
            file.unlink()


def _owners(runs: tuple[range, ...]) -> list[tuple[int, int]]:
    return [(owner, index) for owner, run in enumerate(runs) for index in run]


def _name(index: int, course: Course) -> str:
    """Two sets of entries alternate, as a crash may leave one torn."""
    return f"training-part-{index}-{course.saves % 2}"


def _arrays(tuning: Tuning, exact: bool) -> Weights:
    groups = {"stored": tuning.stored()}
    if exact:
        groups |= {key: getattr(tuning, key) for key in ("start", "variables", "average")}
        groups |= {key: {n: both[key] for n, both in tuning.moments.items()} for key in "mv"}
    return {f"{key} {name}": a for key, group in groups.items() for name, a in group.items()}


def _group(arrays: Weights, key: str) -> Weights:
    return {n.removeprefix(f"{key} "): a for n, a in arrays.items() if n.startswith(f"{key} ")}


def _tuning(arrays: Weights, tops: dict[str, int], steps: int) -> Tuning:
    if not (start := _group(arrays, "start")):
        return Tuning.begin(_group(arrays, "stored"), tops)
    variables, average, m, v = (_group(arrays, k) for k in ("variables", "average", "m", "v"))
    moments = {name: {"m": m[name], "v": v[name]} for name in variables}
    return Tuning(start, tops, variables, average, moments, steps)
