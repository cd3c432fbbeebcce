"""What `distq quantize` does around a job: take the outputs, and afterwards review and publish."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distq.backend import device, kernels
from distq.calibration.corpus import Reader, window_length
from distq.checkpoint import family, upload
from distq.checkpoint.provenance import read_provenance
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.evaluate.report import VerifyReport
from distq.evaluate.review import Reviewer
from distq.events import Info, Listener, Notice, labelled
from distq.job import make
from distq.plan import budget, fit, planning
from distq.plan.forecast import Forecast
from distq.run import ladder, start
from distq.run.log import RunLog
from distq.run.preparation import Claimed, Prepared, prepare
from distq.run.publish import findings_of
from distq.run.report import QuantizeReport
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.settings.data import SCORING_LENGTH
from distq.sources import misreadings
from distq.sources.folder import locate, locate_source
from distq.tracing.model import TracedModel


@dataclass(frozen=True)
class Result:
    """Of one size."""

    made: QuantizeReport
    review: VerifyReport


def dry_run(settings: QuantizeSettings, cluster: Cluster, report: Listener) -> dict[str, Forecast]:
    """By output, the plan. The caller checks the disks, after it has shown the plan."""
    limit = None if settings.plan_for else settings.memory_of(cluster.rank, cluster.size)
    sizes = ladder.sizes(settings)
    with device.limited(limit):
        folder = cluster.lead(lambda: locate_source(settings, needs_weights=False))
        folder.remarks.extend(
            misreadings.check(settings.model, folder.config, settings.allow_misreading)
        )
        source, plans = TracedModel(folder, settings.trust_remote_code, cluster), {}
        listeners = [labelled(name, report) for name in sizes]
        asked = [
            fit.resolved(one, source, cluster, tell)
            for one, tell in zip(sizes.values(), listeners, strict=True)
        ]
        recipe = {} if settings.time is None else budget.spend(asked, source, None, cluster)
        for one, tell in zip(asked, listeners, strict=True):
            settled = budget.followed(one, recipe, tell)
            plan = planning.make_plan(settled, source, cluster, tell, None, len(sizes))
            plans[one.mlx_path] = plan.forecast
        return plans


def quantize(settings: QuantizeSettings, cluster: Cluster, report: Listener) -> list[Result]:
    """Write each size, unless it is there already, and review it. It is kept either way."""
    trusted, sizes = settings.trust_remote_code, ladder.sizes(settings)
    with device.limited(settings.memory_of(cluster.rank, cluster.size)):
        with contextlib.ExitStack() as held:
            jobs = [
                _claim(one, held, cluster, labelled(name, report)) for name, one in sizes.items()
            ]
            folder, asks = jobs[0].begun.folder, settings.asks_for_checks
            reviewer = cluster.lead(lambda: Reviewer.prepare(settings, folder, trusted, asks))
            cluster.lead(lambda: _check_repositories(jobs))
            new = _make([job for job in jobs if not job.begun.finished], cluster, report)
            made = [job.begun.finished or new[job.workspace.output] for job in jobs]
            if settings.sizes:
                members = dict(zip(sizes, (job.workspace.output for job in jobs), strict=True))
                repositories = {name: one.upload_repo for name, one in sizes.items()}
                cluster.lead(lambda: family.write(members, repositories, report))

        reviewer = cluster.lead(lambda: reviewer.beside(folder, report))

        is_long = "max_context_kl" in settings.behaviour_limits
        text = cluster.lead(lambda: _long_text(jobs[0], report)) if is_long else None

        def concluded(job: Claimed, made: QuantizeReport) -> Result:
            findings, output = findings_of(made, job.settings), job.workspace.output
            return Result(made, reviewer.review(findings, locate(str(output)), text, report))

        return [
            cluster.lead(functools.partial(concluded, *pair))
            for pair in zip(jobs, made, strict=True)
        ]


def _claim(
    settings: QuantizeSettings, held: contextlib.ExitStack, cluster: Cluster, report: Listener
) -> Claimed:
    output = Path(settings.mlx_path).expanduser().resolve()
    workspace = held.enter_context(contextlib.closing(Workspace(output)))
    log = held.enter_context(RunLog(output, report))
    return Claimed(
        settings, workspace, log, cluster.lead(lambda: start.check(settings, workspace, log))
    )


def _long_text(job: Claimed, report: Listener) -> np.ndarray | None:
    """Drawn as `verify` draws it: the held-out windows are few, and gone once a job is done."""
    settings, folder, made = job.settings, job.begun.folder, read_provenance(job.workspace.output)
    length = window_length(folder, None, SCORING_LENGTH) - 1
    reader = Reader(folder, settings.trust_remote_code, report)
    count = -(-settings.long_context // length)
    try:
        marks = made.calibration_marks if made else ""
        return reader.for_scoring(settings, count, length, settings.seed, marks).windows
    except DistqError as error:  # which must not cost the job's other figures
        report(Notice(f"The long context is not checked; distq verify can do that. {error}"))
        return None


def _check_repositories(jobs: list[Claimed]) -> None:
    for one in (job for job in jobs if job.settings.upload_repo):
        finished = one.workspace.output if one.begun.finished else None
        upload.check(str(one.settings.upload_repo), finished, one.settings.overwrite)


@kernels.own_traces()
def _make(jobs: list[Claimed], everyone: Cluster, report: Listener) -> dict[Path, QuantizeReport]:
    if not jobs:
        return {}
    settings, made = jobs[0].settings, dict[Path, QuantizeReport]()
    source = TracedModel(
        jobs[0].begun.folder, settings.trust_remote_code, everyone, settings.spill_folder
    )
    report = report if jobs[1:] else jobs[0].log
    passes = defaultdict[Hashable, list[Prepared]](list)
    for one in prepare(jobs, source, everyone, report):
        passes[one.common].append(one)
    if len(passes) > 1:
        why = "sizes share one if they have the same basis, and ranks share their windows"
        report(Info(f"This takes {len(passes)} passes over the source: {why}."))
    for together in passes.values():
        work = functools.partial(make, together, source, report)
        reports = everyone.within(together[0].plan.sharing.layout.ranks, work)
        made |= zip((one.workspace.output for one in together), reports, strict=True)
    return made


def upload_those_that_passed(
    settings: QuantizeSettings, results: list[Result], cluster: Cluster, report: Listener
) -> Iterator[str | None]:
    """Each size's repository on the Hub, once it is there."""
    for one, result in zip(ladder.sizes(settings).values(), results, strict=True):
        repository, output = one.upload_repo, Path(one.mlx_path).expanduser().resolve()
        if repository and result.review.failures:
            report(Notice(f"{output} failed a check, so it is not uploaded to {repository}."))
            repository = None
        elif repository:
            cluster.lead(
                functools.partial(upload.publish, repository, output, one.overwrite, report)
            )
        yield repository
