"""With codes fixed, tune scales, biases and norms end to end on KL to the source.

After EfficientQAT (arXiv:2407.11062). The source stream's last state gives the teacher's
logits, so there is no teacher in memory.
"""

import itertools
import time
from collections.abc import Callable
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
from distq.stages.relay import Relay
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
    saves: int = 0

    def entry(self) -> Entry:
        groups = enumerate((self.variables, self.best, self.adam.means, self.adam.squares))
        arrays = {f"{i} {name}": array for i, group in groups for name, array in group.items()}
        return Entry(arrays, {"steps": self.adam.steps, "least": self.least, "saves": self.saves})

    @staticmethod
    def from_entry(entry: Entry) -> "Course":
        variables, best, means, squares = (
            {name[2:]: array for name, array in entry.arrays.items() if name.startswith(f"{i} ")}
            for i in range(4)
        )
        adam = descent.Adam(entry.facts["steps"], means, squares)
        return Course(entry.facts["least"], variables, best, adam, entry.facts.get("saves", 0))


@timed("distillation")
def distill(size: Size, teacher: Stream, windows: np.ndarray, cluster: Cluster) -> None:
    """Leaves the size with the model that is best on held-out windows.

    teacher: the source's stream at the head.
    """
    plan = size.plan
    journal = size.journal
    parts = size.parts
    before = size.scores
    report = size.report
    assert before is not None
    ranks, spread, network = plan.sharing.distilling, plan.sharing.spreads, teacher.network
    if 1 < len(ranks) < cluster.size and cluster.backend != "mpi":
        report(Notice(f"Distillation runs over MPI: {cluster.backend} needs every rank."))
    if spread:
        teacher = teacher.moved(dict.fromkeys(range(len(windows)), ranks[-1]), cluster)
    elif len(ranks) < cluster.size or (cluster.size > 1 and plan.sharing.layout.by_blocks):
        shares = tuple(cluster.shares[rank] for rank in ranks)
        teacher = teacher.moved(
            {w: ranks[owner_of(w, shares)] for w in range(len(windows))}, cluster
        )

    def on_those_that_fit(some: Cluster) -> tuple[list[str], Quality]:
        notes = journal.on(some)
        line, sharers = (some, Cluster()) if spread else (Cluster(), some)
        owners = [min(i * line.size // network.depth, line.size - 1) for i in range(len(parts))]
        outer, own = notes.load(parts[-1]).arrays, dict[int, Weights]()
        for index, name in enumerate(parts):
            arrays = notes.load(name).arrays if index < network.depth else _norms(outer)
            own |= {index: arrays} if owners[index] == line.rank else {}
        student = Student.begin(network, plan.of(None, network), own)
        start = Stream.begin(network, outer, windows, sharers, teacher.budget)
        relay = Relay(line, sharers, start, teacher)

        def scored(student: Student) -> Quality:
            as_stored = replace(relay, start=start.running_in(plan.precisions.dtypes))
            ends = as_stored.run(student, plan.held_out)
            return measure(teacher, ends, windows, plan.held_out, some, plan.kinds)

        if (best := _train(student, relay, scored, before.kl, notes, some, report)) is None:
            report(Notice("Distillation did not lower the held-out KL, and is dropped."))
            return parts, before
        for index, name in enumerate(parts):
            stored = _on_rank_0(best.packed(index) if index in own else None, owners[index], line)
            stored = outer | stored if index == network.depth else stored
            notes.write_note(f"distilled-{name}", Entry(stored), notes.tip)
        return [f"distilled-{name}" for name in parts], scored(best)

    size.parts, size.scores = cluster.within(ranks, on_those_that_fit)


def _norms(outer: Weights) -> Weights:
    return {name: array for name, array in outer.items() if array.ndim == 1}


def _on_rank_0(arrays: Weights | None, owner: int, line: Cluster) -> Weights:
    """Empty on a rank that has no part in this."""
    return (line.carry(arrays, owner, 0) if owner else arrays) or {}


def _train(
    student: Student,
    relay: Relay,
    scored: Callable[[Student], Quality],
    kl: float,
    journal: Journal,
    cluster: Cluster,
    report: Listener,
) -> Student | None:
    """The student with the least held-out KL, if that is below `kl`."""
    plan, steps = student.plan, student.plan.recipe.distill_steps
    if course := _resumed(journal, relay.line):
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
        gradients = relay.gradients(replace(student, variables=course.variables), batch)
        course.variables = course.adam.step(course.variables, gradients, _rates(step, steps))
        check = descent.check_is_due(step, steps, _HELD_OUT_CHECKS)
        if check:
            kl = scored(replace(student, variables=course.variables)).kl
            report(Info(f"Distillation step {step + 1}: held-out KL {kl:.4f}"))
            if kl < course.least:  # never true of NaN
                course.best, course.least = course.variables, kl
        unsaved_for = cluster.all_gather(time.monotonic() - saved_at)[0]
        if check or unsaved_for > _SECONDS_BETWEEN_SAVES:
            _save(course, journal, relay.line)
            saved_at = time.monotonic()
    report(Progress("Distilling", steps, steps))
    return replace(student, variables=course.best) if course.best else None


def _notes(line: Cluster, turn: int) -> list[str]:
    """By rank. Several cannot be replaced at once, so two sets of them take turns."""
    several = [f"{_ENTRY}-{rank}-of-{line.size}-{turn % 2}" for rank in range(line.size)]
    return several if line.size > 1 else [_ENTRY]


def _save(course: Course, journal: Journal, line: Cluster) -> None:
    course.saves += 1
    own = course.entry()
    for rank, name in enumerate(_notes(line, course.saves)):
        arrays = _on_rank_0(own.arrays if rank == line.rank else None, rank, line)
        journal.write_note(name, Entry(arrays, own.facts), journal.tip)


def _resumed(journal: Journal, line: Cluster) -> Course | None:
    whole = []
    for names in dict.fromkeys(tuple(_notes(line, turn)) for turn in (0, 1)):
        steps, own = set(), None
        for rank, name in enumerate(names):
            entry = journal.read_note(name, journal.tip)
            steps.add(entry.facts["steps"] if entry else None)
            own = entry if rank == line.rank else own
        whole += [Course.from_entry(own)] if own and len(steps) == 1 else []
    return max(whole, key=lambda course: course.adam.steps, default=None)


def _rates(step: int, steps: int) -> dict[str, float]:
    """Higher rates undo errors that cancel finely. Adam's first steps are the wildest."""
    pace = (32 / max(steps, 16)) ** 0.5 * (1 - step / steps) * min(1, (step + 1) / 4)
    return {"stretch": 2e-3 * pace, "shift": 7e-4 * pace, "gain": 5e-4 * pace}
