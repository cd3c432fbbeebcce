"""With codes fixed, tune scales, biases and norms end to end on KL to the source.

After EfficientQAT (arXiv:2407.11062). The source's stream at the head gives the teacher's logits,
so there is no teacher in memory. Either each rank holds the whole student and some of the windows,
or, where that does not fit, a run of its parts in a pipeline.
"""

import itertools
import time
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from distq.cluster import Cluster
from distq.evaluate.quality import Quality, measure
from distq.events import Info, Notice, Progress
from distq.methods import descent
from distq.methods.weights import Weights
from distq.parallel import pipeline
from distq.parallel.pipeline import Pipeline
from distq.run import resume
from distq.run.journal import Entry
from distq.run.output import Finished, Output
from distq.run.timing import timed
from distq.stages.context import Context
from distq.stages.student import Student
from distq.tracing.streams import Stream

_HELD_OUT_CHECKS = 2
_SECONDS_BETWEEN_SAVES = 300
_MINIBATCH_DRAW = 2**31


@dataclass(frozen=True)
class Course:
    """How far distillation has come. best: the variables with the `least` held-out KL, if any."""

    least: float
    variables: Weights
    best: Weights = field(default_factory=dict)
    adam: descent.Adam = field(default_factory=descent.Adam)
    saves: int = 0

    @property
    def steps(self) -> int:
        return int(self.adam.step)

    def entry(self) -> Entry:
        state = {name: one for name, one in self.adam.state.items() if name in self.variables}
        moments = ({name: one[key] for name, one in state.items()} for key in "mv")
        groups = enumerate((self.variables, self.best, *moments))
        arrays = {f"{i} {name}": array for i, group in groups for name, array in group.items()}
        facts = {"steps": self.steps, "least": self.least, "saves": self.saves}
        return Entry(arrays, facts | {"moments": "means"})

    @staticmethod
    def from_entry(entry: Entry) -> "Course":
        variables, best, first, second = (
            {name[2:]: array for name, array in entry.arrays.items() if name.startswith(f"{i} ")}
            for i in range(4)
        )
        adam, facts = descent.Adam(), entry.facts
        # Up to version 2 of the journal, Adam's moments were sums.
        m, v = (1 if "moments" in facts else 1 - beta for beta in adam.betas)
        adam.state.update({name: {"m": m * first[name], "v": v * second[name]} for name in first})
        adam.state["step"] = mx.array(facts["steps"], mx.uint64)
        return Course(facts["least"], variables, best, adam, facts.get("saves", 0))


@timed("distillation")
def distill(
    output: Output, before: Finished, teacher: Stream, windows: np.ndarray, cluster: Cluster
) -> Finished:
    """The model that is best on held-out windows. teacher: the source's stream at the head."""
    sharing, network, journal = output.plan.sharing, teacher.network, output.journal
    if 1 < len(sharing.distilling) < cluster.size and cluster.backend != "mpi":
        output.report(Notice(f"Distillation runs over MPI: {cluster.backend} needs every rank."))
    teacher = pipeline.dealt_for_distillation(teacher, len(windows), sharing, cluster)

    def on_those_that_fit(ranks: Cluster) -> Finished:
        ranks = ranks if ranks.size > 1 else Cluster()
        line, sharers = (Pipeline(ranks), Cluster()) if sharing.spreads else (Pipeline(), ranks)
        outer, own = resume.load(journal, "head", ranks).arrays, dict[int, Weights]()
        norms = {name: array for name, array in outer.items() if array.ndim == 1}
        for index, name in enumerate(before.parts):
            arrays = resume.load(journal, name, ranks).arrays if index < network.depth else norms
            own |= {index: arrays} if line.owner(index, network.depth) == line.ranks.rank else {}
        student = Student(Context.of(output, None, network, sharers), own)
        start = Stream.begin(network, outer, windows, sharers, teacher.budget)
        trainer = _Trainer(output, student, start, teacher, windows, line, ranks)
        if not (best := trainer.train(before.quality.kl)):
            output.report(Notice("Distillation did not lower the held-out KL, and is dropped."))
            return before
        for index, name in enumerate(before.parts):
            packed = student.packed(index, best) if index in own else {}
            packed = line.to_first(packed, line.owner(index, network.depth))
            entry = Entry(outer | packed if index == network.depth else packed)
            resume.save(journal, f"distilled-{name}", entry, ranks)
        return Finished(
            output.plan, [f"distilled-{name}" for name in before.parts], trainer.score(best)
        )

    return cluster.within(sharing.distilling, on_those_that_fit)


@dataclass(frozen=True)
class _Trainer:
    """start: the stream before the first block. ranks: all that take part, in `line` or not."""

    output: Output
    student: Student
    start: Stream
    teacher: Stream
    windows: np.ndarray
    line: Pipeline
    ranks: Cluster

    def train(self, kl: float) -> Weights:
        """The variables with the least held-out KL. Empty if none has less than `kl`."""
        plan, report = self.output.plan, self.output.report
        steps = plan.recipe.distill_steps
        if course := self._resumed():
            report(Info(f"Distillation carries on after step {course.steps}."))
        else:
            course = Course(kl, self.student.variables())
            report(Info(f"Distillation starts from a held-out KL of {kl:.4f}."))
        order = descent.minibatches(len(plan.train), plan.batch_size, (plan.seed, _MINIBATCH_DRAW))
        saved_at = time.monotonic()
        for step, minibatch in itertools.islice(enumerate(order), course.steps, steps):
            if not course.best and step * _HELD_OUT_CHECKS >= steps:
                break  # most of a gain comes by the first check, so the rest is not worth its time
            report(Progress("Distilling", step, steps))
            gradients = self._gradients(course.variables, minibatch)
            variables = course.adam.stepped(course.variables, gradients, _rates(step, steps))
            course = replace(course, variables=variables)
            if is_checked := descent.check_is_due(step, steps, _HELD_OUT_CHECKS):
                kl = self.score(variables).kl
                report(Info(f"Distillation step {step + 1}: held-out KL {kl:.4f}"))
                if kl < course.least:  # never true of NaN
                    course = replace(course, best=variables, least=kl)
            unsaved_for = self.ranks.all_gather(time.monotonic() - saved_at)[0]
            if is_checked or unsaved_for > _SECONDS_BETWEEN_SAVES:
                course, saved_at = replace(course, saves=course.saves + 1), time.monotonic()
                self._save(course)
        report(Progress("Distilling", steps, steps))
        return course.best

    def score(self, variables: Weights) -> Quality:
        plan = self.output.plan
        start = self.start.only(plan.held_out).running_in(plan.precisions.dtypes)
        ends = self.student.run(self.line.receive(start, min(self.student.parts)), variables)
        return measure(
            self.teacher, self.line.send(ends), self.windows, plan.held_out, self.ranks, plan.kinds
        )

    def _gradients(self, variables: Weights, minibatch: range) -> Weights:
        """Of the mean KL. In a pipeline, each window is sent on as soon as it is through."""
        student, line, trips = self.student, self.line, []
        for windows in (
            [minibatch] if line.ranks.size == 1 else (range(w, w + 1) for w in minibatch)
        ):
            entering = line.receive(self.start.only(windows), min(student.parts))
            before, after = student.forward(entering, variables)
            line.send(after)
            trips.append(before)
        sums, count = Weights(), len(trips)
        while trips:
            before, of_states = trips.pop(), line.receive_gradients()
            while before:
                means, of_states = student.backward(
                    before.pop(), variables, self.teacher, of_states
                )
                sums |= {name: sums.get(name, 0) + mean / count for name, mean in means.items()}
            line.send_gradients(of_states)
            mx.eval(sums)
        return sums

    def _names(self, turn: int) -> list[str]:
        """The journal's entries, by rank. Two sets alternate, as a crash may leave one torn."""
        size = self.line.ranks.size
        several = [f"distillation-{rank}-of-{size}-{turn % 2}" for rank in range(size)]
        return several if size > 1 else ["distillation"]

    def _save(self, course: Course) -> None:
        own = course.entry()
        for rank, name in enumerate(self._names(course.saves)):
            entry = Entry(self.line.to_first(own.arrays, rank), own.facts)
            resume.save(self.output.journal, name, entry, self.ranks)

    def _resumed(self) -> Course | None:
        whole = []
        for names in dict.fromkeys(tuple(self._names(turn)) for turn in (0, 1)):
            steps, own = set(), None
            for rank, name in enumerate(names):
                entry = resume.recall(self.output.journal, name, self.ranks)
                steps.add(entry.facts["steps"] if entry else None)
                own = entry if rank == self.line.ranks.rank else own
            whole += [Course.from_entry(own)] if own and len(steps) == 1 else []
        return max(whole, key=lambda course: course.steps, default=None)


def _rates(step: int, steps: int) -> dict[str, float]:
    """Higher rates undo errors that cancel finely. Adam's first steps are the largest."""
    pace = (32 / max(steps, 16)) ** 0.5 * (1 - step / steps) * min(1, (step + 1) / 4)
    return {"stretch": 2e-3 * pace, "shift": 7e-4 * pace, "gain": 5e-4 * pace}
