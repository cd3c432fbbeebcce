"""Put the finished parts together as a checkpoint, with an account of the job."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from distq.checkpoint import contract, runlog, shards, writer
from distq.checkpoint.card import write_card
from distq.checkpoint.record import Record, shard_sizes
from distq.errors import DistqError
from distq.evaluate.quality import Quality
from distq.events import BlockDone
from distq.methods.draft import Weights
from distq.models.folder import LOCAL, Config
from distq.stages.context import Context
from distq.stages.report import QuantizeReport


def publish(
    context: Context, parts: list[str], quality: Quality, blocks: list[BlockDone]
) -> QuantizeReport:
    """parts: the journal's entries that hold the model."""
    source, reports = context.source.folder, []

    def write(folder: Path) -> None:
        language: list[int] = []
        size = shards.write_weights(folder, _arrays(context, parts, language))
        writer.write_small_files(folder, source, _config(context))
        reports.append(_report(context, size, sum(language), quality, blocks))
        record = _record(context, reports[0], folder)
        record.write(folder)
        write_card(folder, source, context.settings, record, bool(context.source.files.tower))
        if broken := contract.violations(folder):
            raise DistqError(
                f"The new checkpoint was not put in place, as loaders would refuse it: {broken[0]} "
                "This is a fault in distq; the finished blocks are kept."
            )
        paths = {} if source.revision else {context.job["model"]: source.name}
        if source.adapter:
            paths[source.adapter.digest] = str(source.adapter.file.parent)
        runlog.note_paths(context.workspace.output, paths)

    context.workspace.publish(write, context.settings.overwrite)
    return reports[0]


def _arrays(context: Context, parts: list[str], sizes: list[int]) -> Iterator[Weights]:
    """All that is stored. `sizes` gains the bytes of each of the language model's parts."""
    files = context.source.files
    for part in parts:
        arrays = context.ledger.load_here(part).arrays
        sizes.append(sum(array.nbytes for array in arrays.values()))
        yield arrays | {
            f"{copy}.{leaf}": arrays[f"{path}.{leaf}"]
            for copy, path in files.copies.items()
            for leaf in ("weight", "scales", "biases")
            if f"{path}.{leaf}" in arrays
        }
    with mx.stream(mx.cpu):  # no GPU work may wait on the disk
        carried = files.carried(context.plan.dtype)
    yield carried


def _config(context: Context) -> Config:
    plan, tower = context.plan, context.source.files.tower
    aliases = tower.aliases if tower else {}
    layers = plan.precisions | {
        alias: plan.precisions[path] for alias, path in aliases.items() if path in plan.precisions
    }
    config = context.source.folder.config
    return writer.quantized_config(config, plan.commonest, layers, plan.dtype, bool(tower))


def _report(
    context: Context, size: int, language_size: int, quality: Quality, blocks: list[BlockDone]
) -> QuantizeReport:
    settings, plan, corpus = context.settings, context.plan, context.corpus
    return QuantizeReport(
        preset=settings.preset,
        recipe=context.recipe,
        precision=plan.commonest,
        dtype=plan.dtype,
        seed=settings.seed,
        size_bytes=size,
        bits_per_weight=8 * language_size / context.network.weight_count,
        layer_notes=plan.notes,
        calibration=corpus.identity(context.train) if context.train else None,
        held_out=corpus.identity(context.held_out),
        quality=quality,
        blocks=blocks,
    )


def _record(context: Context, report: QuantizeReport, folder: Path) -> Record:
    source = context.source.folder
    return Record(
        source=source.public_name,
        revision=source.revision,
        job=context.job,
        shards=shard_sizes(folder),
        report=dataclasses.asdict(report),
        # Held-out windows chose between stages, so they count as calibration text too.
        calibration_marks=context.corpus.marks() if context.train else "",
        adapter=LOCAL + source.adapter.file.parent.name if source.adapter else None,
    )
