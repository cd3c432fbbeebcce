"""An improvement job: train a finished checkpoint on fresh text, for as long as it is given.

Every rank runs this. Training goes in rounds of a few minutes, and each round is journaled. Now and
then the weights are scored on held-out text, and replace the checkpoint if they are better.
"""

import contextlib
import time
from dataclasses import asdict, replace

import numpy as np

from distq.backend import device, kernels
from distq.calibration import overlap
from distq.calibration.corpus import Corpus
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.evaluate import page
from distq.events import Info, Listener, Progress
from distq.plan.training import TrainingPlan
from distq.run.log import RunLog
from distq.run.workspace import Workspace
from distq.settings.improve import ImproveSettings
from distq.settings.job import JobSettings
from distq.training import preparation, subject
from distq.training.clock import Clock, Until
from distq.training.course import Course
from distq.training.judge import Judge
from distq.training.preparation import Models, Training
from distq.training.result import Improved
from distq.training.subject import Subject


def dry_run(settings: ImproveSettings, cluster: Cluster, report: Listener) -> TrainingPlan:
    limit = None if settings.plan_for else settings.memory_of(cluster.rank, cluster.size)
    with device.limited(limit):
        found = cluster.lead(lambda: subject.find(settings, report))
        return Models.of(found, settings, cluster).planned(settings, report, is_fetched=False)


def improve(settings: ImproveSettings, cluster: Cluster, report: Listener) -> Improved:
    settings.require_real_machines()
    began, workspace = time.monotonic(), Workspace(settings.output)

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
        made = train(found, settings, Until(settings.seconds), began, workspace, cluster, log)
        log.end(asdict(made), cluster)
        if name := settings.report:
            cluster.lead(lambda: page.save(name, made.page(), log))
        return made


@kernels.own_traces()
def train(
    found: Subject,
    settings: JobSettings,
    until: Until,
    began: float,
    workspace: Workspace,
    everyone: Cluster,
    report: Listener,
) -> Improved:
    """began: when this run did, by `time.monotonic`. workspace: the output's, which is claimed."""
    models = Models.of(found, settings, everyone)
    plan = models.planned(settings, report, is_fetched=True)
    trained = everyone.lead(models.trained_names)

    def on_those_that_fit(cluster: Cluster) -> Improved:
        cluster = cluster if cluster.size > 1 else Cluster()
        job = preparation.prepare(models, trained, plan, settings, workspace, cluster, report)
        return _loop(job, until, began)

    return everyone.within([one.rank for one in plan.ranks], on_those_that_fit)


def _loop(job: Training, until: Until, began: float) -> Improved:
    trainer, journal, cluster = job.trainer, job.journal, job.journal.cluster
    judge, earlier = Judge.of(job), journal.course()
    clock = Clock(
        until,
        began - (earlier.seconds if earlier else 0),
        trainer.plan.step_seconds,
        4 * cluster.size,
    )
    with clock.timing("check"):
        best = judge.scores()
    course = earlier or Course(job.pace).checked(judge.quality(best).kl, kept=True)
    journal.restore(trainer.student, trainer.line.runs, course)
    job.report(Info(judge.opening(course)))

    while not (ended := cluster.lead(lambda: clock.ending(course))):  # noqa: B023
        if cluster.lead(lambda: clock.check_is_due(course)):  # noqa: B023
            with clock.timing("check"):
                best, course = judge.checked(best, course)
            journal.note(course := replace(course, seconds=clock.seconds))
        else:
            course = _round(job, judge, course, clock)
        job.report(Progress("Training", *cluster.lead(lambda: clock.progress(course))))  # noqa: B023

    job.report(Progress("Training", 1, 1))
    job.report(Info(f"Training ends: {ended}."))
    if course.curve[-1].kept:
        cluster.lead(journal.drop_weights)
    return cluster.lead(lambda: judge.result(best, replace(course, seconds=clock.seconds), ended))


def _round(job: Training, judge: Judge, course: Course, clock: Clock) -> Course:
    trainer, cluster, batch = job.trainer, job.journal.cluster, job.trainer.plan.batch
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
    journal, batch = job.journal, job.trainer.plan.batch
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
