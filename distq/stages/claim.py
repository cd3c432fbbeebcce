"""Rank 0's first step: check the paths, take the output, and see how far the job has come."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from distq.calibration.sources import data_identity, find_files
from distq.checkpoint import destination
from distq.checkpoint.fingerprint import Fingerprint, difference, fingerprint
from distq.checkpoint.journal import Journal
from distq.checkpoint.record import read_record
from distq.checkpoint.runlog import RunLog
from distq.checkpoint.workspace import Workspace
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener
from distq.models.folder import ModelFolder, hub_cache, locate_source
from distq.settings import QuantizeSettings
from distq.stages.report import QuantizeReport


@dataclass(frozen=True)
class Claim:
    """finished: the report of this very job, if the output already holds its result."""

    folder: ModelFolder
    job: Fingerprint
    finished: QuantizeReport | None


def claim(settings: QuantizeSettings, workspace: Workspace, log: RunLog, report: Listener) -> Claim:
    _check_paths(settings, [workspace.output, workspace.folder, log.path])
    folder = locate_source(settings)
    job = fingerprint(settings, folder, data_identity(settings))
    finished = None if settings.restart else _finished(workspace.output, job)
    if finished is None:
        destination.check_replaceable(workspace.output, settings.overwrite)
    workspace.open()
    journal = Journal(workspace)
    if finished is None:
        journal.begin(job, settings.restart)
    else:
        report(Info(f"{settings.mlx_path} already holds the result of this job."))
        if journal.conflict(job) is None:  # another job's work stays
            workspace.clear()
    return Claim(folder, job, finished)


def start_log(settings: QuantizeSettings, log: RunLog, cluster: Cluster) -> None:
    ranks = [dataclasses.asdict(member) for member in cluster.members]
    cluster.lead(lambda: log.start(settings=dataclasses.asdict(settings), ranks=ranks))


def _check_paths(settings: QuantizeSettings, written: list[Path]) -> None:
    protected = {"the hub's cache": hub_cache()}
    if (source := Path(settings.model).expanduser()).exists():
        protected["the source"] = source
    if settings.adapter_path and (adapter := Path(settings.adapter_path).expanduser()).exists():
        protected["the adapter"] = adapter
    found = filter(None, map(find_files, settings.sources))
    data = [path for local in found for path in ([local.root] if local.root else local.files)]
    for path in written:
        destination.check_clear_of(path, protected)
        for read in data:
            destination.check_clear_of(path, {"the data": read})


def _finished(output: Path, job: Fingerprint) -> QuantizeReport | None:
    try:
        record = read_record(output) if output.is_dir() else None
    except DistqError:
        return None  # not provably ours, so it is treated like any other model
    if record is None or difference(record.job, job) or not record.is_whole(output):
        return None
    return QuantizeReport.from_json(record.report)
