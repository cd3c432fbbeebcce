"""Find the checkpoints and their source, and refuse early those that do not compare."""

import base64
from dataclasses import dataclass, replace

from distq.checkpoint.provenance import FILE_NAME, Provenance, read_provenance
from distq.errors import DistqError, UsageError
from distq.evaluate import gguf, marks
from distq.events import BlockDone, Listener, Notice
from distq.methods.rotation import Rotation
from distq.settings import VerifySettings
from distq.sources.folder import LOCAL, ModelFolder
from distq.sources.locating import locate
from distq.sources.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Subject:
    """name: as the user gave it. blocks: empty unless distq made the checkpoint."""

    name: str
    folder: ModelFolder
    blocks: list[BlockDone]
    basis: Rotation | None


@dataclass(frozen=True)
class Subjects:
    """marks: of the text that any of the checkpoints was calibrated on."""

    checkpoints: list[Subject]
    source: ModelFolder | None
    marks: str

    @property
    def reference(self) -> ModelFolder:
        """The model whose tokens all are scored on."""
        return self.source or self.checkpoints[0].folder


def find_subjects(settings: VerifySettings, report: Listener, downloads: bool = True) -> Subjects:
    """downloads: the source's weights, if only they can show that it is the right one."""
    checkpoints, records = [], {}
    for name in (name for name in settings.names if name not in settings.ggufs):
        folder = locate(name)
        blocks: list[BlockDone] = []
        basis = None
        if record := read_provenance(folder.path):
            records[name], (blocks, basis) = record, _recall(record, name)
        checkpoints.append(Subject(name, folder, blocks, basis))
    source = None if settings.no_source else _source(settings, records, report)
    if source is not None and records:
        source = _as_quantized(source, records, report, downloads)
    subjects, trusted = Subjects(checkpoints, source, ""), settings.trust_remote_code
    _check_comparable(subjects, trusted)
    for name in settings.ggufs:
        gguf.check(name, load_tokenizer(subjects.reference, trusted))
    avoided = marks.of_all(records.values(), settings, subjects.reference, trusted, report)
    return replace(subjects, marks=avoided)


def _recall(record: Provenance, name: str) -> tuple[list[BlockDone], Rotation | None]:
    """Each block's losses, and the basis. Refuses a record that is damaged."""
    try:
        if not isinstance(record.source, str) or not isinstance(record.job["model"], str):
            raise TypeError("its source is not text")
        blocks = [
            BlockDone(
                int(block["index"]),
                {k: float("nan" if v is None else v) for k, v in block["losses"].items()},
                str(block["kept"]),
            )
            for block in record.report["blocks"]
        ]
        basis = Rotation.from_json(record.basis) if record.basis else None
        base64.b64decode(record.calibration_marks)
        return blocks, basis
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DistqError(
            f"{FILE_NAME} of {name} is damaged ({error!r}). Restore it, or remove it and pass "
            "--source."
        ) from error


def _source(
    settings: VerifySettings, records: dict[str, Provenance], report: Listener
) -> ModelFolder | None:
    if settings.source is not None:
        return locate(settings.source, settings.revision)
    named = {str(record.job["model"]): name for name, record in records.items()}  # by contents
    if len(named) > 1:
        one, other, *_ = named.values()
        raise UsageError(f"{one} and {other} record different sources. Pass --source MODEL.")
    if not named:
        absent = f"{settings.checkpoint} does not record its source"
        if needy := settings.flag_that_needs_a_source():
            raise UsageError(f"{absent}, and {needy} needs one. Pass --source MODEL.")
        report(Notice(f"{absent}, so only perplexity is measured. For more, pass --source MODEL."))
        return None
    # A checkpoint that has moved away from its run log no longer knows a folder's path.
    record = min(records.values(), key=lambda record: record.source.startswith(LOCAL))
    try:
        return locate(record.source, settings.revision or record.revision)
    except DistqError as error:
        raise DistqError(
            f"{error} If the source has moved, pass --source; for perplexity alone, --no-source."
        ) from error


def _as_quantized(
    source: ModelFolder, records: dict[str, Provenance], report: Listener, downloads: bool
) -> ModelFolder:
    """The source, with any adapter that the checkpoints were merged with."""
    by_adapter = {record.job.get("adapter_path"): name for name, record in records.items()}
    one, *others = by_adapter.values()
    if others:
        raise UsageError(
            f"{one} and {others[0]} do not have the same adapter merged in, so no source fits "
            "both. Verify them one at a time, or pass --no-source."
        )
    source = records[one].with_adapter(source, downloads)
    for remark in source.remarks:
        report(Notice(remark))
    return source


def _check_comparable(subjects: Subjects, trusted: bool) -> None:
    reference = subjects.reference
    vocabulary = load_tokenizer(reference, trusted).get_vocab()
    for one in subjects.checkpoints:
        if load_tokenizer(one.folder, trusted).get_vocab() != vocabulary:
            raise DistqError(
                f"{one.name} and {reference.name} have different tokenizers, so they do not "
                "compare. Verify each checkpoint with --source the model that it was made from."
            )
        mine, theirs = one.folder.vocabulary_size, reference.vocabulary_size
        if subjects.source and mine and theirs and mine != theirs:
            raise DistqError(
                f"{one.name} has {mine:,} logits and {reference.name} has {theirs:,}, so "
                "they do not compare. Give --source the model that the checkpoint was made from."
            )
