"""Find the checkpoint that is to be trained and its source, and refuse a wrong pair early."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from distq.checkpoint.provenance import Provenance, read_provenance
from distq.errors import DistqError, UsageError
from distq.evaluate.subjects import find_subjects
from distq.events import Listener, ignore
from distq.methods.affine import rows_of
from distq.methods.weights import is_float
from distq.run import destination, start
from distq.settings import Precision, VerifySettings
from distq.settings.improve import ImproveSettings
from distq.sources import reading
from distq.sources.folder import ModelFolder
from distq.sources.identity import folder_digest
from distq.sources.locating import locate
from distq.sources.weights import Dtypes
from distq.tracing.model import TracedModel

_SAMPLED_ROWS, _LEAST_LIKENESS = 64, 0.5


@dataclass(frozen=True)
class Subject:
    """folder: the output, if an earlier run wrote it, or else the checkpoint that was given.

    origin: the digest of what training began with. marks: of the text that it has seen so far.
    """

    folder: ModelFolder
    source: ModelFolder
    record: Provenance | None
    origin: str
    marks: str


def find(settings: ImproveSettings, report: Listener) -> Subject:
    given, output = locate(settings.checkpoint), settings.output
    if "quantization" not in given.config:
        raise UsageError(
            f"{settings.checkpoint} is not a quantized MLX checkpoint. Make one with distq "
            "quantize, whose --time trains it too."
        )
    record = read_provenance(given.path)
    if record is None and settings.source is None:
        raise UsageError(f"{settings.checkpoint} does not record its source. Pass --source MODEL.")
    shared = ("checkpoint", "source", "revision", "data", "text_field", "trust_remote_code")
    asked = VerifySettings(**{name: getattr(settings, name) for name in shared})
    found = find_subjects(asked, report, downloads := not settings.dry_run)
    source = found.source
    assert source is not None
    if source.path == given.path:
        raise UsageError("--source is the checkpoint itself. Give the model that it was made from.")
    if record and not record.was_made_from(source, downloads):
        raise UsageError(
            f"{source.name} is not the model that {settings.checkpoint} was made from, "
            f"{record.source}, or has changed since. Give --source that model, as it was."
        )
    if settings.dry_run:
        return Subject(given, source, record, "", found.marks)
    in_place = output.exists() and output.samefile(given.path)
    read = {"the source": source.path} | ({} if in_place else {"the checkpoint": given.path})
    start.check_clear(settings, read, [output])
    given.fetch_weights()
    origin = (_origin_of(output) if in_place else None) or folder_digest(given)
    if in_place or _origin_of(output) == origin:
        destination.check_replaceable(output, overwrite=True)
        marks = find_subjects(replace(asked, checkpoint=str(output)), ignore).marks
        return Subject(locate(str(output)), source, read_provenance(output), origin, marks)
    destination.check_replaceable(output, settings.overwrite)
    return Subject(given, source, record, origin, found.marks)


def _origin_of(output: Path) -> str | None:
    record = read_provenance(output) if output.is_dir() else None
    return record.training.get("origin") if record else None


@dataclass(frozen=True)
class Contents:
    """How the checkpoint is stored. layers: by path, those that are quantized.

    exact: those that have the precision of the source's own few-bit values. trained: by name.
    replaced: the arrays that a pass over the source would give anew. Empty if it cannot.
    """

    dtypes: Dtypes
    layers: dict[str, Precision]
    exact: frozenset[str]
    trained: frozenset[str]
    replaced: frozenset[str]


def contents_of(checkpoint: TracedModel, source: TracedModel) -> Contents:
    """What is trained: the blocks' affine scales and biases, the norms, and float routers.

    A source's own few-bit values stay, as does an array that the files hold in another form.
    """
    network, release = checkpoint.network, reading.released(checkpoint.folder)
    with mx.stream(mx.cpu):
        stored, few_bits = checkpoint.files.open(release), source.files.exact()
        layers = network.precisions_in(stored)
        exact = frozenset(path for path, one in layers.items() if one == few_bits.get(path))
        sets: list[tuple[str, ...]] = [
            (f"{path}.scales", f"{path}.biases")
            for path, precision in layers.items()
            if network.part_of(path) is not None and path not in exact
            if precision.mode == "affine" and network.layers[path].kind != "table"
        ]
        kinds = network.layers.values()
        experts = {(one.part, one.shape[0]) for one in kinds if one.kind == "experts"}
        for name, array in stored.items():
            if name.endswith(".weight") and is_float(array):
                is_router = array.ndim == 2 and (network.part_of(name), len(array)) in experts
                sets += [(name,)] if array.ndim == 1 or is_router else []

        # A pass leaves these as the source has them, so their form in the files does not matter.
        idle = {n for n, array in stored.items() if array.ndim > 1 and is_float(array)}
        idle = {name for name in idle if name.rpartition(".")[0] not in layers}
        needed = stored.keys() - idle
        # Each pair is let go once it is compared, or the whole checkpoint would be in memory.
        held = {n for n in list(stored) if _is_same(release.arrays.pop(n, None), stored.pop(n))}
    trained = frozenset(name for names in sets if held.issuperset(names) for name in names)
    is_affine = checkpoint.folder.quantization.get("mode", "affine") == "affine"
    is_whole = is_affine and network.shapes == source.network.shapes and needed <= held
    replaced = frozenset(held if is_whole else ())
    return Contents(checkpoint.files.fetch(), layers, exact, trained, replaced)


def _is_same(held: mx.array | None, stored: mx.array) -> bool:
    """Codes are not read: a loader that moved them would move their scales too."""
    if held is None or held.shape != stored.shape:
        return False
    return held is stored or stored.dtype == mx.uint32 or _equal(held, stored)


def has_the_sources_basis(checkpoint: TracedModel, source: TracedModel) -> bool:
    """For a checkpoint without a record. AWQ's scales and a rotation both change the norms."""
    with mx.stream(mx.cpu):
        ours, theirs = checkpoint.files.open(), source.files.open()
        return all(_equal(a, theirs[n].astype(a.dtype)) for n, a in ours.items() if a.ndim == 1)


def _equal(one: mx.array, other: mx.array) -> bool:
    return bool(mx.array_equal(one, other))


def require_alike(checkpoint: TracedModel, source: TracedModel) -> None:
    """For a checkpoint without a record. Rounding and AWQ's scales keep most weights' signs."""
    ours, theirs = checkpoint.files.open(), source.files.open()
    layers = {p: one for p, one in checkpoint.network.layers.items() if one.kind == "linear"}
    likeness = 0.0
    if checkpoint.network.shapes == source.network.shapes:
        path = max(layers, key=lambda p: math.prod(layers[p].shape) * (layers[p].part is not None))
        rows, width = slice(_SAMPLED_ROWS), layers[path].shape[-1]
        with mx.stream(mx.cpu):
            one, other = (rows_of(arrays, path, width, rows) for arrays in (ours, theirs))
            likeness = float((one * mx.sign(other)).sum() / mx.abs(one).sum())
    if not likeness > _LEAST_LIKENESS:
        raise DistqError(
            f"The weights of {checkpoint.folder.name} are not rounded from those of "
            f"{source.folder.name}. Give --source the model that it was made from."
        )
