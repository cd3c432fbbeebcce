"""Put a trained checkpoint in place, with the layout of the one that it began as. On rank 0."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from distq.calibration.corpus import TextIdentity
from distq.checkpoint import card, places, plot
from distq.checkpoint.provenance import Provenance, read_provenance
from distq.cluster.wire import octets
from distq.evaluate import page, wording
from distq.evaluate.quality import Quality, verdict_to_publish
from distq.methods.weights import Weights
from distq.run import log
from distq.run.workspace import Workspace
from distq.sources import companions
from distq.sources.folder import ModelFolder
from distq.sources.headers import INDEX_NAME, places_in
from distq.sources.identity import identity
from distq.training.course import Point
from distq.training.subject import Subject


@dataclass(frozen=True)
class Improved:
    """What `improve` says of itself. Its figures count all runs on this output and text.

    quality: of the checkpoint as it stands, on `held_out`. curve: each check. ended: why it did.
    rounded_again: whether its codes are those of a new pass.
    """

    checkpoint: str
    source: str
    seconds: float
    rounded_again: bool
    tokens: int
    kl_before: float
    held_out: TextIdentity
    quality: Quality
    curve: list[Point]
    ended: str

    def page(self) -> str:
        checks = [(point.seconds, point.kl, "") for point in self.curve]
        kept = [(point.seconds, point.kl, "") for point in self.curve if point.kept]
        picture = plot.svg({"every check": checks, "kept": kept}, "time", wording.duration)
        return page.filled("training.html", made=self, picture=picture)


@dataclass(frozen=True)
class PassText:
    """tokens: of the most text that any pass has had. data: identifies that of today's codes."""

    tokens: int = 0
    data: str | None = None

    @staticmethod
    def of(record: Provenance) -> "PassText | None":
        """None if no pass may follow, as it would change the basis."""
        if known := record.training.get("pass_text"):
            return PassText(**known)
        if record.basis or record.report.get("recipe", {}).get("awq", True):
            return None
        if not has_gptq(record):
            return PassText()
        return PassText(record.report["calibration"]["tokens"], record.job.get("data"))


def record_of(subject: Subject, may_round: bool) -> Provenance:
    """The checkpoint's record, or a first one for another tool's, which a pass `may_round`."""
    source = subject.source
    record = subject.record or Provenance(
        source.name, source.revision, identity(source) | {"derived": []}, {}, {"blocks": []}
    )
    training = record.training | {"origin": subject.origin}
    if may_round:  # training changes the norms, so a later run could not tell
        training["pass_text"] = asdict(PassText())
    return replace(record, training=training, calibration_marks=subject.marks)


def has_gptq(record: Provenance) -> bool:
    recipe = record.report.get("recipe", {})
    return bool(recipe.get("compensation")) or record.training.get("pass") == "kept"


def amend(output: Path, facts: dict[str, Any]) -> Provenance:
    """Change these facts of a record's `training`, and nothing else. None drops one."""
    record = read_provenance(output)
    assert record is not None
    training = {key: one for key, one in (record.training | facts).items() if one is not None}
    (record := replace(record, training=training)).write(output)
    return record


def with_figures(record: Provenance, made: Improved, marks: str) -> Provenance:
    """marks: of the text that was trained on, or that chose what to keep."""
    report = record.report | {"held_out": asdict(made.held_out), "quality": asdict(made.quality)}
    if report["held_out"] != record.report.get("held_out") and "baseline" in report:
        report["baseline"] = None  # that was scored on other text
    training = record.training | {"tokens": made.tokens, "kl_before": made.kl_before}
    return replace(record, report=report, training=training, calibration_marks=marks)


def write(
    folder: ModelFolder,
    trained: Iterable[Weights],
    record: Provenance,
    workspace: Workspace,
    trusted: bool,
) -> None:
    """Copy `folder` with these arrays in place of its own, and give the copy the output's name."""
    output, copies = workspace.output, companions.read(folder, trusted)
    for name in ("config.json", INDEX_NAME, card.FILE_NAME, card.PLOT):
        if (file := folder.path / name).exists():
            copies[name] = companions.public_bytes(file)
    with workspace.publishing(overwrite=True) as staged:
        for name, content in copies.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(content)
        held: dict[str, tuple[Path, int, int]] = {}
        for shard in folder.stored_files():
            copy = shutil.copyfile(shard, staged / shard.name)
            held |= {name: (copy, start, size) for name, start, size in places_in(copy)}
        for name, array in (item for arrays in trained for item in arrays.items()):
            copy, start, size = held[name]
            assert array.nbytes == size, name  # or it would spoil its neighbour
            with copy.open("r+b") as opened:
                opened.seek(start)
                opened.write(octets(array).data)
        if "tokens" in record.training:
            verdict = verdict_to_publish(Quality.from_json(record.report["quality"]))
            card.set_section(staged, card.QUALITY, card.quality(record, verdict))
        record.describing(staged).write(staged)
        _bring_draft_head(folder.path, output, record)
        log.keep_private(output, record)


def _bring_draft_head(given: Path, output: Path, record: Provenance) -> None:
    theirs, ours = places.draft_folder(given), places.draft_folder(output)
    if record.has_draft and theirs.is_dir() and not ours.exists():
        shutil.copytree(theirs, ours)
