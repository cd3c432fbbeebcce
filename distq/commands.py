"""What `distq quantize` does around a job: take the outputs, and afterwards review and publish."""

import contextlib
import functools
import shutil
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from distq import improvement
from distq import job as quantization
from distq.backend import device, kernels
from distq.checkpoint import card, family, places, upload
from distq.checkpoint.provenance import read_provenance
from distq.cluster import Cluster
from distq.evaluate import marks, wording
from distq.evaluate.replies import differences
from distq.evaluate.report import VerifyReport
from distq.evaluate.review import Reviewer
from distq.events import Info, Listener, Notice, labelled
from distq.parallel.weights import SharedModel
from distq.plan import budget, fit, text
from distq.plan.forecast import Forecast
from distq.run import draft_head, ladder, log, migration, rescoring, start
from distq.run.log import RunLog
from distq.run.output import Finished
from distq.run.pace import Pace
from distq.run.preparation import Prepared, planned, prepare
from distq.run.publish import publish
from distq.run.report import QuantizeReport
from distq.run.start import Claimed
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.sources import misreadings
from distq.sources.folder import ModelFolder
from distq.sources.locating import locate, locate_source
from distq.sources.tokenizer import load_tokenizer
from distq.stages import experts, rotation
from distq.training import preparation, result
from distq.training.clock import Until
from distq.training.journal import TrainingJournal
from distq.training.subject import Subject


@dataclass(frozen=True)
class Result:
    """What became of one checkpoint: its job's report, and its review."""

    made: QuantizeReport
    review: VerifyReport
    source: ModelFolder


def dry_run(settings: QuantizeSettings, cluster: Cluster, report: Listener) -> dict[str, Forecast]:
    """By output, the plan. The caller checks the disks, after it has shown the plan."""
    limit = None if settings.plan_for else settings.memory_of(cluster.rank, cluster.size)
    sizes = ladder.sizes(settings)
    with device.limited(limit):
        folder = cluster.lead(lambda: locate_source(settings, needs_weights=False))
        folder.remarks.extend(
            misreadings.check(settings.model, folder.config, settings.allow_misreading)
        )
        source = SharedModel(folder, settings.trust_remote_code, cluster)
        reports = [labelled(name, report) for name in sizes]
        asked = [
            fit.resolved(text.resolved(one, source), source, r)
            for one, r in zip(sizes.values(), reports, strict=True)
        ]
        recipe = {} if settings.time is None else budget.spend(asked, source)
        plans = planned(asked, recipe, source, reports, [None] * len(asked))
        return {one.mlx_path: plan.forecast for one, plan in plans}


def quantize(settings: QuantizeSettings, cluster: Cluster, report: Listener) -> list[Result]:
    """Write each size, unless it is there already, and review it. It is kept either way."""
    settings.require_real_machines()
    trusted, sizes = settings.trust_remote_code, ladder.sizes(settings)
    with device.limited(settings.memory_of(cluster.rank, cluster.size)):
        with contextlib.ExitStack() as held:
            jobs = [
                _claim(one, held, cluster, labelled(name, report)) for name, one in sizes.items()
            ]
            folder, asks = jobs[0].start.folder, settings.asks_for_checks
            reviewer = cluster.lead(lambda: Reviewer.prepare(settings, folder, trusted, asks))
            cluster.lead(lambda: _check_repositories(jobs))
            new = _make([job for job in jobs if not job.start.finished], cluster, report)
            made = [job.start.finished or new[job.workspace.output] for job in jobs]
            made = [_trained(job, one, cluster) for job, one in zip(jobs, made, strict=True)]
            made = _completed(jobs, made, cluster, report)
            if settings.sizes:
                members = dict(zip(sizes, (job.workspace.output for job in jobs), strict=True))
                cluster.lead(lambda: family.write(members, {}))

        reviewer = cluster.lead(lambda: reviewer.beside(folder, report))
        window = cluster.lead(lambda: _long_window(jobs, reviewer, report))

        def concluded(job: Claimed, made: QuantizeReport) -> Result:
            findings, output = made.findings(job.settings), job.workspace.output
            if settings.report and made.quality.replies and not job.settings.trains:
                findings = replace(findings, replies=log.last_replies(output))
            review = reviewer.review(findings, locate(str(output)), window, report)
            if checks := wording.behaviour_rows(review.behaviour):
                card.set_section(output, card.CHECKS, card.checks(checks, review.failures))
            return Result(made, review, folder)

        return [
            cluster.lead(functools.partial(concluded, *pair))
            for pair in zip(jobs, made, strict=True)
        ]


def _claim(
    settings: QuantizeSettings, held: contextlib.ExitStack, cluster: Cluster, report: Listener
) -> Claimed:
    output = Path(settings.mlx_path).expanduser().resolve()
    workspace = held.enter_context(contextlib.closing(Workspace(output)))
    run_log = held.enter_context(RunLog(output, report))
    begun = cluster.lead(lambda: start.check(settings, workspace, run_log))
    return Claimed(settings, workspace, run_log, begun)


def _published(job: Prepared, finished: Finished, source: SharedModel) -> QuantizeReport:
    """Write the checkpoint, with a note of the training that is to follow, if any."""
    settings, plan, claim = job.settings, finished.plan, job.claim
    if (turns := job.corpus.turns) and finished.quality.replies:
        tokenizer = load_tokenizer(source.folder, settings.trust_remote_code)
        log.keep_replies(claim.workspace.output, differences(finished.scores, turns, tokenizer))
    until = budget.for_training(settings, plan, time.monotonic() - claim.began)
    if until is None:
        return publish(job, finished, source, {})
    output, origin = claim.workspace.output, claim.start.root
    journal = TrainingJournal.of(output, origin, claim.settings, Cluster(), claim.log, False)
    if plan.train:  # so that the figures before and after are of the same text
        held_out = job.corpus.part(plan.held_out)
        journal.keep_text("held-out", held_out, held_out.marks())
    return publish(job, finished, source, {"origin": origin, "due": until})


def _trained(job: Claimed, made: QuantizeReport, cluster: Cluster) -> QuantizeReport:
    """Train a checkpoint for as long as its record says is due."""
    output = job.workspace.output
    record = cluster.lead(lambda: read_provenance(output))
    if record is None or "due" not in record.training:
        return made
    origin, folder = record.training["origin"], cluster.lead(lambda: locate(str(output)))
    found = Subject(folder, job.start.folder, record, origin, record.calibration_marks)
    until, began = Until(**record.training["due"]), time.monotonic()
    job.log.start(job.settings, cluster)
    models = preparation.Models.of(found, job.settings, cluster)
    prepared = preparation.prepare(models, job.settings, job.workspace, job.log)
    improvement.train(prepared, until, began)

    def conclude() -> QuantizeReport:
        trained = result.amend(output, {"due": None})
        shutil.rmtree(places.training_folder(output), ignore_errors=True)
        return QuantizeReport.from_json(trained.report)

    made = cluster.lead(conclude)
    job.log.end(asdict(made) | {"blocks": len(made.blocks)}, cluster)
    return made


def _completed(
    jobs: list[Claimed], made: list[QuantizeReport], cluster: Cluster, report: Listener
) -> list[QuantizeReport]:
    """Write draft heads, and rescore outputs that held out different text."""
    differ = len({one.held_out.sha256 for one in made}) > 1

    def complete(job: Claimed) -> QuantizeReport:
        settings, folder, output = job.settings, job.start.folder, job.workspace.output
        if differ or settings.upload_repo or (output / places.OLD_DRAFT_FILE).exists():
            migration.upgrade(settings, folder, output)
        draft_head.ensure(settings, folder, output, job.log)
        record = read_provenance(output)
        assert record is not None
        return QuantizeReport.from_json(record.report)

    stored = {job.workspace.output: cluster.lead(functools.partial(complete, job)) for job in jobs}
    if not differ:
        return made
    settings, folders = jobs[0].settings, cluster.lead(lambda: [locate(str(o)) for o in stored])
    models = [
        SharedModel(f, settings.trust_remote_code, cluster)
        for f in (jobs[0].start.folder, *folders)
    ]
    return rescoring.on_one_text(stored, settings, models, report)


def _long_window(jobs: list[Claimed], reviewer: Reviewer, report: Listener) -> np.ndarray | None:
    """Draw text for the long-context check, as `verify` does."""
    settings, folder = jobs[0].settings, jobs[0].start.folder
    if "max_context_kl" not in settings.behaviour_limits:
        return None
    records = filter(None, (read_provenance(job.workspace.output) for job in jobs))
    avoided = marks.of_all(records, settings, folder, settings.trust_remote_code, report)
    return reviewer.long_window(settings, settings.seed, avoided, None, report)


def _check_repositories(jobs: list[Claimed]) -> None:
    for one in (job for job in jobs if job.settings.upload_repo):
        finished = one.workspace.output if one.start.finished else None
        upload.check(_destination(one.settings, one.start.folder), finished)


def _destination(settings: QuantizeSettings, source: ModelFolder) -> upload.Destination:
    return upload.Destination(
        str(settings.upload_repo), source, settings.public, settings.overwrite
    )


@kernels.own_traces()
def _make(jobs: list[Claimed], everyone: Cluster, report: Listener) -> dict[Path, QuantizeReport]:
    if not jobs:
        return {}
    settings, made = jobs[0].settings, dict[Path, QuantizeReport]()
    source = SharedModel(
        jobs[0].start.folder, settings.trust_remote_code, everyone, settings.spill_folder
    )
    report = report if jobs[1:] else jobs[0].log
    passes = defaultdict[Hashable, list[Prepared]](list)
    for one in prepare(jobs, source, report):
        passes[one.common].append(one)
    if len(passes) > 1:
        why = "sizes share one if they have the same basis, and ranks share them alike"
        report(Info(f"This takes {len(passes)} passes over the source: {why}."))
    waiting = sum(map(len, passes.values()))
    for together in passes.values():
        pace = _pace(together, len(together) / waiting)
        work = functools.partial(_one_pass, together, source, pace, report)
        waiting -= len(together)
        made |= everyone.within(together[0].output.plan.sharing.layout.ranks, work)
    return made


def _pace(jobs: list[Prepared], part: float) -> Pace:
    """part: what these outputs get of the time that is left for passes."""
    claim, settings = jobs[0].claim, min((one.settings for one in jobs), key=lambda one: one.bits)
    if settings.seconds is None or not any(text.chooses_steps(one.claim.settings) for one in jobs):
        return Pace()
    now, end = time.monotonic(), claim.began + settings.share_of_the_pass * settings.seconds
    return Pace(now + part * (end - now))


def _one_pass(
    jobs: list[Prepared], source: SharedModel, pace: Pace, report: Listener, cluster: Cluster
) -> dict[Path, QuantizeReport]:
    """Run the job for outputs that share a pass over the source, and write their checkpoints."""
    outputs, windows = [one.output for one in jobs], jobs[0].corpus.windows
    tightest = min((output.plan for output in outputs), key=lambda plan: min(plan.sharing.rooms))
    budgets = start.set_up(tightest, jobs[0].settings, source.network, cluster)
    for one in jobs:
        cluster.lead(one.begin)
        one.claim.log.start(one.settings, cluster, one.output.plan.forecast, source.network.depth)
    source = rotation.applied(source.on(cluster), windows[0], outputs, budgets[0], report)
    made = {}
    done = quantization.quantize(source, outputs, jobs[0].corpus, *budgets, pace, report)
    for one, finished in zip(jobs, done, strict=True):
        written = cluster.lead(functools.partial(_published, one, finished, source))
        experts.report_coverage(written.blocks, len(finished.plan.train), one.claim.log)
        one.claim.log.end(asdict(written) | {"blocks": len(written.blocks)}, cluster)
        made[one.claim.workspace.output] = written
    return made


def upload_those_that_passed(
    settings: QuantizeSettings, results: list[Result], cluster: Cluster, report: Listener
) -> Iterator[upload.Uploaded | None]:
    """Upload each checkpoint that passed its gates. Yields None for the others."""
    sizes, published = ladder.sizes(settings), dict[str, upload.Uploaded]()
    outputs = {name: Path(one.mlx_path).expanduser().resolve() for name, one in sizes.items()}
    for (name, one), made in zip(sizes.items(), results, strict=True):
        if one.upload_repo and made.review.failures:
            output = outputs[name]
            report(Notice(f"{output} failed a check, so it is not uploaded to {one.upload_repo}."))
        elif one.upload_repo:
            destination = _destination(one, made.source)
            published[name] = cluster.lead(
                functools.partial(_upload, destination, outputs[name], report)
            )
        yield published.get(name)
    if settings.sizes and published:
        cluster.lead(lambda: _link_sizes(outputs, published))


def _upload(destination: upload.Destination, output: Path, report: Listener) -> upload.Uploaded:
    """Upload a checkpoint and its draft head, whose repository is no more public."""
    record, head = read_provenance(output), places.draft_folder(output)
    upload.require_whole(output)
    if not (record and record.has_draft):
        return upload.publish(destination, output, report)
    for_head = replace(destination, repository=destination.repository + places.DRAFT_ENDING)
    upload.require_whole(head, is_draft=True)
    upload.check(for_head, head)
    uploaded = upload.publish(destination, output, report)
    upload.publish(replace(for_head, public=uploaded.visibility == "public"), head, report)
    return uploaded


def _link_sizes(outputs: dict[str, Path], published: dict[str, upload.Uploaded]) -> None:
    family.write(outputs, published)
    for name, one in published.items():
        upload.update_card(one.repository, outputs[name])
