"""Write a checkpoint's draft head, as a folder beside it. On rank 0.

MLX Swift reads every safetensors file in a checkpoint's folder. With a draft head among them, it
takes Qwen3.5 for an unconverted model, and gives nonsense.
"""

import contextlib
from pathlib import Path

import mlx.core as mx

from distq.checkpoint import card, places, shards, writer
from distq.checkpoint.provenance import Provenance, read_provenance
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.events import Info, Listener, Notice
from distq.methods.weights import Weights
from distq.run import destination, start
from distq.run.workspace import Workspace
from distq.settings import QuantizeSettings
from distq.sources import companions, drafts
from distq.sources.folder import ModelFolder
from distq.sources.headers import read_header
from distq.tracing.model import TracedModel


def ensure(settings: QuantizeSettings, source: ModelFolder, output: Path, report: Listener) -> None:
    """Write it, unless the checkpoint has none or it is there and whole."""
    made, folder = read_provenance(output), places.draft_folder(output)
    if made is None or not made.has_draft:
        return
    old_file = output / places.OLD_DRAFT_FILE
    if not _is_current(folder, made, settings.overwrite) or old_file.exists():
        start.check_paths(settings, [folder, places.work_folder(folder)])
        model = TracedModel(source, settings.trust_remote_code, Cluster())
        model.fetch()
        with mx.stream(mx.cpu):  # no GPU work may wait on the disk
            names = model.files.draft_names()
            if old_file.exists():
                _require_copy(old_file, drafts.opened(source, names))
            _write(folder, source, names, made, settings.trust_remote_code, report)
        old_file.unlink(missing_ok=True)
    report(Info(f"The draft head, for multi-token prediction, is in {folder}."))


def _is_current(folder: Path, made: Provenance, overwrite: bool) -> bool:
    """Whether the folder holds this job's draft head. Refuses one that may not be replaced."""
    there = read_provenance(folder) if folder.is_dir() else None
    if there is None or there.job.keys() != {"model"}:
        try:
            destination.check_replaceable(folder, overwrite=False)
        except DistqError as error:
            raise DistqError(
                f"The draft head goes in {folder}, which holds something else. Move that away, "
                "and repeat the command; the checkpoint itself is finished."
            ) from error
        return False
    if (there.job["model"], there.inputs) != (made.job["model"], made.inputs):
        cause = "holds the draft head of another source"
    elif damaged := there.damage(folder):
        cause = f"holds this job's draft head, but {damaged} is damaged or absent"
    else:
        return True
    if not overwrite:
        raise DistqError(f"{folder} {cause}. Pass --overwrite to write it again.")
    return False


def _write(
    folder: Path,
    source: ModelFolder,
    names: list[str],
    made: Provenance,
    trusted: bool,
    report: Listener,
) -> None:
    config = writer.restated(source.config, source.declared_dtype)
    try:
        drafter = drafts.as_a_drafter(source, config)
    except DistqError as error:
        drafter = None
        report(Notice(f"The draft head keeps the source's layout, as {error}."))
    config, arrays = drafter or (config, drafts.opened(source, names))
    record = Provenance(
        source=source.name,
        revision=source.revision,
        job={"model": made.job["model"]},
        shards={},
        report={"blocks": []},
        inputs=made.inputs,
    )
    with contextlib.closing(Workspace(folder)) as workspace:
        workspace.open()
        with workspace.publishing(overwrite=True) as staged:
            shards.write_weights(staged, [arrays], "mlx" if drafter else "pt")
            writer.write_small_files(staged, companions.read(source, trusted), config)
            record.describing(staged).write(staged)
            card.write_for_draft(staged, source, drafter is not None)


def _require_copy(file: Path, arrays: Weights) -> None:
    """An earlier release's file is dropped only if nothing is lost with it."""
    is_same = read_header(file).tensors.keys() == arrays.keys()
    stored: Weights = mx.load(str(file))  # type: ignore[assignment]
    if not (is_same and all(mx.array_equal(stored.pop(n), arrays.pop(n)) for n in list(arrays))):
        raise DistqError(
            f"{file} is damaged, or has been changed, and MLX Swift misreads a checkpoint that "
            "holds it. Move it out of that folder, and repeat the command."
        )
