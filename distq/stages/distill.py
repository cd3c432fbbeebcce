"""With codes fixed, tune scales, biases and norms end to end on KL to the source.

After EfficientQAT (arXiv:2407.11062). The source stream's last state gives the teacher's
logits, so there is no teacher in memory.
"""

import itertools
import time
from dataclasses import dataclass, field, replace

from distq.checkpoint.journal import Entry
from distq.cluster import Cluster
from distq.cluster.collectives import owner_of
from distq.evaluate.quality import Quality, measure
from distq.events import Info, Notice, Progress
from distq.methods import descent
from distq.methods.draft import Weights
from distq.models.streams import Stream
from distq.stages.context import Context
from distq.stages.student import Student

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


def distill(
    context: Context, parts: list[str], teacher: Stream, ends: Stream
) -> tuple[list[str], Quality]:
    """Takes the journal's entries that hold the model, and both streams at the head.

    Returns those of the model that is best on held-out windows, and its quality on them.
    """
    cluster, ranks = context.cluster, context.layout.distilling
    with context.timed("head"):
        quality = _measure(context, teacher, ends)
    if not context.recipe.distill_steps:
        return parts, quality
    outer, shares = ends.outer, tuple(cluster.shares[rank] for rank in ranks)
    del ends
    if len(ranks) < cluster.size:
        windows = range(len(context.corpus.windows))
        teacher = teacher.moved({w: ranks[owner_of(w, shares)] for w in windows}, cluster)

    def work(some: Cluster) -> tuple[list[str], Quality]:
        return _distill(context.on(some), parts, teacher, outer, quality)

    with context.timed("distillation"):
        return cluster.within(ranks, work)


def _distill(
    context: Context, parts: list[str], teacher: Stream, outer: Weights, before: Quality
) -> tuple[list[str], Quality]:
    ledger = context.ledger
    start, student = context.begin(outer), Student.begin(context, parts[:-1], outer)
    saved = ledger.recall(_ENTRY, ledger.tip)
    if saved is None:
        course = Course(before.kl, student.variables)
        context.report(Info(f"Distillation starts from a held-out KL of {course.least:.4f}."))
    else:
        course = Course.from_entry(saved)
        context.report(Info(f"Distillation carries on after step {course.adam.steps}."))
    _train(context, course, student, start, teacher)
    if not course.best:
        context.report(Notice("Distillation did not lower the held-out KL, and is dropped."))
        return parts, before

    best = replace(student, variables=course.best)
    for index, name in enumerate(parts):
        stored = outer | best.packed(index) if name == parts[-1] else best.packed(index)
        ledger.record(f"distilled-{name}", Entry(stored), ledger.tip)
    quality = _measure(context, teacher, best.run(start.only(context.held_out)))
    return [f"distilled-{name}" for name in parts], quality


def _train(
    context: Context, course: Course, student: Student, start: Stream, teacher: Stream
) -> None:
    settings, steps = context.settings, context.recipe.distill_steps
    order = descent.batches(len(context.train), settings.batch_size, (settings.seed, _BATCH_DRAW))
    saved_at = time.monotonic()
    for step, batch in itertools.islice(enumerate(order), course.adam.steps, steps):
        if not course.best and step * _HELD_OUT_CHECKS >= steps:
            break  # most of a gain comes by the first check, so none by then is not worth the rest
        context.report(Progress("Distilling", step, steps))
        gradients = replace(student, variables=course.variables).gradients(start, teacher, batch)
        course.variables = course.adam.step(course.variables, gradients, _rates(step, steps))
        check = descent.check_is_due(step, steps, _HELD_OUT_CHECKS)
        if check:
            ends = replace(student, variables=course.variables).run(start.only(context.held_out))
            kl = _measure(context, teacher, ends).kl
            context.report(Info(f"Distillation step {step + 1}: held-out KL {kl:.4f}"))
            if kl < course.least:  # never true of NaN
                course.best, course.least = course.variables, kl
        unsaved_for = context.cluster.all_gather(time.monotonic() - saved_at)[0]
        if check or unsaved_for > _SECONDS_BETWEEN_SAVES:
            context.ledger.record(_ENTRY, course.entry(), context.ledger.tip)
            saved_at = time.monotonic()
    context.report(Progress("Distilling", steps, steps))


def _measure(context: Context, teacher: Stream, ends: Stream) -> Quality:
    held_out = teacher.only(context.held_out), ends.only(context.held_out)
    return measure(*held_out, context.corpus.windows, context.cluster)


def _rates(step: int, steps: int) -> dict[str, float]:
    """Higher rates undo errors that cancel finely. Adam's first steps are the wildest."""
    pace = (32 / max(steps, 16)) ** 0.5 * (1 - step / steps) * min(1, (step + 1) / 4)
    return {"stretch": 2e-3 * pace, "shift": 7e-4 * pace, "gain": 5e-4 * pace}
