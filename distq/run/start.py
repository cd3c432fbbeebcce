"""The start of a job: check the paths, take the output, and see how far an earlier run came."""

from dataclasses import dataclass
from pathlib import Path

from distq.calibration.locating import find_files
from distq.checkpoint.provenance import read_provenance
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Notice
from distq.plan.planning import Plan
from distq.run import destination, inputs
from distq.run.fingerprint import (
    Fingerprint,
    difference,
    digest,
    fingerprint,
    upgraded,
    with_data_by_contents,
)
from distq.run.journal import read_header, unresumable
from distq.run.log import RunLog
from distq.run.report import QuantizeReport
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.settings.data import DataSettings
from distq.sources import companions, misreadings
from distq.sources.folder import ModelFolder
from distq.sources.hub import hub_cache
from distq.sources.locating import locate_source
from distq.tracing.network import Network
from distq.tracing.spill import Budget

_MADE_WITH_AWQ = "It was made with AWQ's scales, so the source's adapters do not fit it."


@dataclass(frozen=True)
class Start:
    """job, root: as the job began. finished: its report, if the output already holds its result.

    seconds: of its earlier runs.
    """

    folder: ModelFolder
    job: Fingerprint
    root: str
    finished: QuantizeReport | None
    seconds: float


@dataclass(frozen=True)
class Claimed:
    """One output folder, which is this job's until it ends."""

    settings: QuantizeSettings
    workspace: Workspace
    log: RunLog
    start: Start

    @property
    def began(self) -> float:
        """By `time.monotonic`, as if all earlier runs had come just before this one."""
        return self.log.opened - self.start.seconds


def check(settings: QuantizeSettings, workspace: Workspace, log: RunLog) -> Start:
    """On rank 0: check the paths and the source, lock the output, and read any earlier run."""
    check_paths(settings, [workspace.output, workspace.folder, log.path])
    folder = locate_source(settings)
    copies = companions.read(folder, settings.trust_remote_code)
    job = fingerprint(settings, folder, copies)
    # A job that was stopped just as it had published has nothing to restart.
    redo = settings.restart and (settings.overwrite or not workspace.folder.exists())
    finished = None if redo else _finished(workspace.output, settings, job, folder, copies, log)
    if finished is None:
        destination.check_replaceable(workspace.output, settings.overwrite)
    workspace.open()
    earlier = None if settings.restart else read_header(workspace)
    begun, root = earlier or (job, digest(job | {"derived": None, "parallel": None}))
    conflict = difference(begun := with_data_by_contents(begun, settings), job)
    if finished is not None:
        log(Info(f"{settings.mlx_path} already holds the result of this job."))
        if finished.recipe.awq and not settings.recipe.awq:
            log(Notice(f"{_MADE_WITH_AWQ} --restart --overwrite makes it without them."))
        if not conflict:  # another job's work stays
            workspace.clear()
    elif conflict:
        raise unresumable(workspace, conflict)
    # A job that has begun is finished, whatever a later release has learnt about its source.
    allowed = settings.allow_misreading or bool(earlier or finished)
    folder.remarks.extend(misreadings.check(settings.model, folder.config, allowed))
    return Start(folder, begun, root, finished, log.carry_on() if earlier else 0)


def set_up(
    plan: Plan, settings: QuantizeSettings, network: Network, cluster: Cluster
) -> tuple[Budget, Budget]:
    """Set this rank up for its share. Returns its memory for streams, and for caches."""
    cluster.use_backend(settings.backend)
    cluster.shares = plan.sharing.layout.shares
    network.splits = plan.sharing.splits
    network.loads_float32 = plan.work.compute_dtype == "float32"
    room, for_streams = plan.sharing.rooms[cluster.rank], plan.sharing.for_streams[cluster.rank]
    return Budget(for_streams, settings.spill_folder), Budget(room - for_streams)


def check_paths(settings: QuantizeSettings, written: list[Path]) -> None:
    given = {"the source": settings.model, "the adapter": settings.adapter_path}
    paths = {role: Path(name).expanduser() for role, name in given.items() if name}
    check_clear(settings, {role: path for role, path in paths.items() if path.exists()}, written)


def check_clear(text: DataSettings, read: dict[str, Path], written: list[Path]) -> None:
    """Nothing that a job writes may overlap what it reads. read: by its role, in words."""
    found = filter(None, map(find_files, text.sources))
    data = [path for local in found for path in ([local.root] if local.root else local.files)]
    for path in written:
        destination.check_clear_of(path, {"the hub's cache": hub_cache()} | read)
        for file in data:
            destination.check_clear_of(path, {"the data": file})


def _finished(
    output: Path,
    settings: QuantizeSettings,
    job: Fingerprint,
    folder: ModelFolder,
    copies: dict[str, bytes],
    log: RunLog,
) -> QuantizeReport | None:
    try:
        made = read_provenance(output) if output.is_dir() else None
        if made is None:
            return None
        if differs := difference(with_data_by_contents(upgraded(made.job), settings), job):
            log(Info(f"{output} holds another job's result: {differs}."))
            return None
        if damaged := made.damage(output):
            log(Notice(f"{output} holds this job's result, but {damaged} is damaged or absent."))
            return None
        if changed := inputs.first_changed(made, output, folder, copies):
            log(Notice(f"{output} is out of date: the source's {changed} has changed since."))
            return None
        if (made.job.get("parallel"), job["parallel"]) == ("blocks", "data"):
            return None  # the same job, but the user now asks for the exact way
        return QuantizeReport.from_json(made.report)
    except (DistqError, KeyError, TypeError, ValueError):
        return None  # not provably ours, so it is treated like any other model
