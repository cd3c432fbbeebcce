"""An improvement job: train a finished checkpoint on fresh text, for as long as it is given.

Every rank runs this. Training goes in rounds of a few minutes, and each round is journaled. Now and
then the weights are scored on held-out text, and replace the checkpoint if they are better. A
checkpoint that was rounded on far less text than there is time for is first rounded again.
"""

import contextlib
import functools
import time
from dataclasses import asdict, replace

import numpy as np

from distq import rerounding
from distq.backend import device, kernels
from distq.calibration import overlap
from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.evaluate import page
from distq.events import BlockDone, Event, Info, Listener, Progress, ignore
from distq.plan.training import TrainingPlan
from distq.run.log import RunLog
from distq.run.workspace import Workspace
from distq.settings.improve import ImproveSettings
from distq.training import preparation, result, subject
from distq.training.clock import Clock, Until
from distq.training.course import Course
from distq.training.judge import Judge
from distq.training.preparation import Models, Training
from distq.training.result import Improved
from distq.training.subject import Subject
from distq.training.trainer import Trainer


def dry_run(settings: ImproveSettings, cluster: Cluster, report: Listener) -> TrainingPlan:
    limit = None if settings.plan_for else settings.memory_of(cluster.rank, cluster.size)
    with device.limited(limit):
        found = cluster.lead(lambda: subject.find(settings, report))
        models = Models.of(found, settings, cluster)
        plan = models.planned(settings, settings.output, report, is_fetched=False)
        rerounding.announce(found, settings, models.source, report)
        return plan


def improve(settings: ImproveSettings, cluster: Cluster, report: Listener) -> Improved:
    settings.require_real_machines()
    began, until, workspace = time.monotonic(), Until(settings.seconds), Workspace(settings.output)

    def claim() -> Subject:
        page.check_destination(settings.report)
        found = subject.find(settings, log)
        workspace.open()
        if workspace.holds_work():
            raise DistqError(
                f"An unfinished distq quantize job is to write {workspace.output}. Finish it, or "
                "choose another --mlx-path."
            )
        return found

    with (
        device.limited(settings.memory_of(cluster.rank, cluster.size)),
        contextlib.closing(workspace),
        RunLog(workspace.output, report) as log,
    ):
        found = cluster.lead(claim)
        log.start(settings, cluster)
        job = preparation.prepare(Models.of(found, settings, cluster), settings, workspace, log)
        if _round_again(job, until, began):
            began, found = time.monotonic(), cluster.lead(lambda: subject.find(settings, ignore))
            models = Models.of(found, settings, cluster, job.models.source)
            job = preparation.prepare(models, settings, workspace, log)
        made = train(job, until, began)
        log.end(asdict(made), cluster)
        if name := settings.report:
            cluster.lead(lambda: page.save(name, made.page(), log))
        return made


@kernels.own_traces()
def train(job: Training, until: Until, began: float) -> Improved:
    """began: when this run did, by `time.monotonic`."""
    return job.with_trainer(functools.partial(_loop, until=until, began=began))


@kernels.own_traces()
def _round_again(job: Training, until: Until, began: float) -> bool:
    """Run a pass and judge it, if one fits the time and can gain. Returns whether it ran."""
    cluster, judge, earlier = job.journal.cluster, Judge.of(job), job.journal.course()
    clock = _clock(job, until, began, earlier)
    left = cluster.lead(lambda: (until.seconds or 0) - clock.seconds)
    if left <= 0 or (chosen := rerounding.Pass.within(job, left)) is None:
        return False
    best = job.with_trainer(lambda _, one: one.scores(judge.windows, one.reference(judge.windows)))
    course = earlier or Course(job.pace).checked(judge.quality(best), kept=True)
    if course.has_nothing_to_gain:
        return False
    job.report(Info(judge.opening(course)))
    device.give_back_memory()

    def counting(event: Event) -> None:
        """Journal the time with each block, so that a later run has only what is left."""
        if isinstance(event, BlockDone) and cluster.rank == 0:
            replace(job.journal, cluster=Cluster()).note(replace(course, seconds=clock.seconds))
        job.report(event)

    rounded = chosen.run(judge, counting)
    against = judge.objection(rounded.scores, best, course)
    outcome = chosen.noted(kept := not against)
    job = replace(job, record=replace(job.record, training=job.record.training | outcome))
    if kept:
        cluster.lead(job.journal.drop_weights)  # those go with the old codes
        course = replace(course, lost=course.tokens)
    else:
        cluster.lead(lambda: result.amend(job.workspace.output, outcome))
    pace, course = job.pace if kept else course.pace, replace(course, seconds=clock.seconds)
    given = rounded.scores, against, course, rounded.arrays(), rounded.text.marks()
    course = replace(judge, job=job).checked(*given)
    job.journal.note(replace(course, pace=pace, seconds=clock.seconds))
    cluster.lead(rounded.discard)
    return True


def _loop(job: Training, trainer: Trainer, until: Until, began: float) -> Improved:
    journal, cluster = job.journal, job.journal.cluster
    judge, earlier = Judge.of(job), journal.course()
    reference, clock = trainer.reference(judge.windows), _clock(job, until, began, earlier)
    with clock.timing("check"):
        best = trainer.scores(judge.windows, reference)
    course = earlier or Course(job.pace).checked(judge.quality(best), kept=True)
    journal.restore(trainer.student, trainer.line.runs, course)
    job.report(Info(judge.opening(course)))

    while not (ended := cluster.lead(lambda: clock.ending(course))):  # noqa: B023
        if cluster.lead(lambda: clock.check_is_due(course)):  # noqa: B023
            with clock.timing("check"):
                scores = trainer.scores(judge.windows, reference)
                against = judge.objection(scores, best, course)
                lot = journal.text(f"lot-{course.lots % 2}")
                arrays = journal.stored(trainer.line.runs[-1].stop, course)
                course = judge.checked(scores, against, course, arrays, lot[1] if lot else "")
                best = best if against else scores
            journal.note(course := replace(course, seconds=clock.seconds))
        else:
            course = _round(job, trainer, judge, course, clock)
        job.report(Progress("Training", *cluster.lead(lambda: clock.progress(course))))  # noqa: B023

    job.report(Progress("Training", 1, 1))
    job.report(Info(f"Training ends: {ended}."))
    if course.curve[-1].kept:
        cluster.lead(journal.drop_weights)
    return cluster.lead(lambda: judge.result(best, replace(course, seconds=clock.seconds), ended))


def _clock(job: Training, until: Until, began: float, earlier: Course | None) -> Clock:
    began -= earlier.seconds if earlier else 0
    plan = job.plan
    return Clock(until, began, plan.step_seconds, plan.round_seconds, 4 * len(plan.ranks))


def _round(job: Training, trainer: Trainer, judge: Judge, course: Course, clock: Clock) -> Course:
    cluster, batch = job.journal.cluster, job.plan.batch
    lot, course = _lot(job, judge, course, clock)
    steps = cluster.lead(lambda: clock.round(course))
    steps = max(1, min(steps, (len(lot.windows) - course.taken) // batch))
    windows = lot.windows.take(course.taken + np.arange(steps * batch), 0, mode="wrap")
    with clock.timing("step", steps):
        trainer.train(windows, course.steps, course.pace)
        course = course.after(steps, windows, clock.seconds)
        job.journal.save(trainer.student, trainer.line.runs, course, clock.until.seconds is None)
    return course


def _lot(job: Training, judge: Judge, course: Course, clock: Clock) -> tuple[Corpus, Course]:
    """The text that the next round takes from: a new lot, if the last is used up."""
    journal, batch = job.journal, job.plan.batch
    held = journal.text(f"lot-{course.lots % 2}") if course.lots else None
    if held and course.taken + batch <= len(held[0].windows):
        return held[0], course
    steps = journal.cluster.lead(lambda: clock.lot_steps(course))
    if held and not steps:
        return held[0], replace(course, taken=0)
    course, trained = replace(course, lots=course.lots + 1, taken=0), held[1] if held else ""
    with clock.timing("lot"):
        given = course.lots, max(steps, 1) * batch, judge.marks, trained
        lot = journal.cluster.lead(lambda: job.text.lot(*given))
    journal.keep_text(f"lot-{course.lots % 2}", lot, overlap.joined(trained, lot.marks()))
    return lot, course
