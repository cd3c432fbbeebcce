"""Put the finished parts together as a checkpoint, with an account of the job."""

import dataclasses
from pathlib import Path

from distq.calibration import overlap
from distq.checkpoint import contract, writer
from distq.checkpoint.record import Record, shard_sizes
from distq.errors import DistqError
from distq.evaluate.quality import Quality
from distq.events import BlockDone
from distq.stages.context import Context
from distq.stages.report import QuantizeReport


def publish(
    context: Context, parts: list[str], quality: Quality, blocks: list[BlockDone]
) -> QuantizeReport:
    """parts: the journal's entries that hold the model."""
    settings, plan, network = context.settings, context.plan, context.network
    source, corpus, workspace = context.source.folder, context.corpus, context.workspace
    size = plan.stored_bytes(network)
    report = QuantizeReport(
        preset=settings.preset,
        recipe=context.recipe,
        precision=plan.commonest,
        dtype=plan.dtype,
        seed=settings.seed,
        size_bytes=size,
        bits_per_weight=8 * size / network.weight_count,
        layer_notes=plan.notes,
        calibration=corpus.identity(context.train) if context.train else None,
        held_out=corpus.identity(context.held_out),
        quality=quality,
        blocks=blocks,
    )
    # Held-out windows chose between stages, so they count as calibration text too.
    marks = overlap.mark(corpus.windows) if context.train else ""

    def write(folder: Path) -> None:
        writer.write_weights(folder, (context.ledger.load_here(name).arrays for name in parts))
        config = writer.quantized_config(source.config, plan.commonest, plan.precisions, plan.dtype)
        writer.write_small_files(folder, source, config)
        facts = context.job, shard_sizes(folder), dataclasses.asdict(report), marks
        Record(source.name, source.revision, *facts).write(folder)
        if broken := contract.violations(folder):
            raise DistqError(
                f"The new checkpoint was not put in place, as loaders would refuse it: {broken[0]} "
                "This is a fault in distq; the finished blocks are kept."
            )

    workspace.publish(write, settings.overwrite)
    return report
