"""With codes fixed, tune scales, biases and norms end to end on KL to the source.

After EfficientQAT (arXiv:2407.11062). The source stream's last state gives the teacher's
logits, so there is no teacher in memory.
"""

import itertools
import time
from dataclasses import dataclass, field, replace

import numpy as np

from distq.cluster import Cluster
from distq.cluster.collectives import owner_of
from distq.evaluate.quality import Quality, measure
from distq.events import Info, Listener, Notice, Progress
from distq.methods import descent
from distq.methods.weights import Weights
from distq.run.entries import Entry
from distq.run.journal import Journal
from distq.run.size import Size
from distq.run.timing import timed
from distq.stages.student import Student
from distq.tracing.streams import Stream

_ENTRY = "distillation"
_HELD_OUT_CHECKS = 2
_SECONDS_BETWEEN_SAVES = 300
_BATCH_DRAW = 2**31


@dataclass
class Course:
    """How far distillation has come. best: the variables with the `least` held-out KL, if any."""

    least: float
    variables: Weights
    best: Weights = field(default_factory=dict)
    adam: descent.Adam = field(default_factory=descent.Adam)

    def entry(self) -> Entry:
        groups = enumerate((self.variables, self.best, self.adam.means, self.adam.squares))
        arrays = {f"{i} {name}": array for i, group in groups for name, array in group.items()}
        return Entry(arrays, {"steps": self.adam.steps, "least": self.least})

    @staticmethod
    def from_entry(entry: Entry) -> "Course":
        variables, best, means, squares = (
            {name[2:]: array for name, array in entry.arrays.items() if name.startswith(f"{i} ")}
            for i in range(4)
        )
        adam = descent.Adam(entry.facts["steps"], means, squares)
        return Course(entry.facts["least"], variables, best, adam)


@timed("distillation")
def distill(size: Size, teacher: Stream, windows: np.ndarray, cluster: Cluster) -> None:
    """Leaves the size with the model that is best on held-out windows.

    teacher: the source's stream at the head.
    """
    plan, journal, parts, before, report = (
        size.plan,
        size.journal,
        size.parts,
        size.scores,
        size.report,
    )
    assert before is not None
    ranks, network = plan.sharing.distilling, teacher.network
    if 1 < len(ranks) < cluster.size and cluster.backend != "mpi":
        report(Notice(f"Distillation runs over MPI: {cluster.backend} needs every rank."))
    if len(ranks) < cluster.size or (cluster.size > 1 and plan.sharing.layout.by_blocks):
        shares = tuple(cluster.shares[rank] for rank in ranks)
        teacher = teacher.moved(
            {w: ranks[owner_of(w, shares)] for w in range(len(windows))}, cluster
        )

    def on_those_that_fit(some: Cluster) -> tuple[list[str], Quality]:
        notes = journal.on(some)
        *blocks, outer = (notes.load(name).arrays for name in parts)
        student = Student.begin(network, plan.of(None, network), blocks, outer)
        start = Stream.begin(network, outer, windows, some, teacher.budget)
        best = _train(student, start, teacher, windows, before.kl, notes, some, report)
        if best is None:
            report(Notice("Distillation did not lower the held-out KL, and is dropped."))
            return parts, before
        for index, name in enumerate(parts):
            stored = outer | best.packed(index) if name == parts[-1] else best.packed(index)
            notes.write_note(f"distilled-{name}", Entry(stored), notes.tip)
        ends = best.run(start.only(plan.held_out))
        scores = measure(teacher, ends, windows, plan.held_out, some, plan.kinds)
        return [f"distilled-{name}" for name in parts], scores

    size.parts, size.scores = cluster.within(ranks, on_those_that_fit)


def _train(
    student: Student,
    start: Stream,
    teacher: Stream,
    windows: np.ndarray,
    kl: float,
    journal: Journal,
    cluster: Cluster,
    report: Listener,
) -> Student | None:
    """The student with the least held-out KL, if that is below `kl`."""
    plan, steps = student.plan, student.plan.recipe.distill_steps
    if saved := journal.read_note(_ENTRY, journal.tip):
        course = Course.from_entry(saved)
        report(Info(f"Distillation carries on after step {course.adam.steps}."))
    else:
        course = Course(kl, student.variables)
        report(Info(f"Distillation starts from a held-out KL of {course.least:.4f}."))
    order = descent.batches(len(plan.train), plan.batch, (plan.seed, _BATCH_DRAW))
    saved_at = time.monotonic()
    for step, batch in itertools.islice(enumerate(order), course.adam.steps, steps):
        if not course.best and step * _HELD_OUT_CHECKS >= steps:
            break  # most of a gain comes by the first check, so none by then is not worth the rest
        report(Progress("Distilling", step, steps))
        student = replace(student, variables=course.variables)
        gradients = student.gradients(start, teacher, batch, cluster)
        course.variables = course.adam.step(course.variables, gradients, _rates(step, steps))
        check = descent.check_is_due(step, steps, _HELD_OUT_CHECKS)
        if check:
            ends = replace(student, variables=course.variables).run(start.only(plan.held_out))
            kl = measure(teacher, ends, windows, plan.held_out, cluster).kl
            report(Info(f"Distillation step {step + 1}: held-out KL {kl:.4f}"))
            if kl < course.least:  # never true of NaN
                course.best, course.least = course.variables, kl
        unsaved_for = cluster.all_gather(time.monotonic() - saved_at)[0]
        if check or unsaved_for > _SECONDS_BETWEEN_SAVES:
            journal.write_note(_ENTRY, course.entry(), journal.tip)
            saved_at = time.monotonic()
    report(Progress("Distilling", steps, steps))
    return replace(student, variables=course.best) if course.best else None


def _rates(step: int, steps: int) -> dict[str, float]:
    """Higher rates undo errors that cancel finely. Adam's first steps are the wildest."""
    pace = (32 / max(steps, 16)) ** 0.5 * (1 - step / steps) * min(1, (step + 1) / 4)
    return {"stretch": 2e-3 * pace, "shift": 7e-4 * pace, "gain": 5e-4 * pace}
