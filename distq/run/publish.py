"""Put the finished parts together as a checkpoint, with an account of the job. On rank 0."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from distq.checkpoint import card, contract, shards, swift, writer
from distq.checkpoint.provenance import Provenance
from distq.errors import DistqError
from distq.evaluate.quality import verdict_to_publish
from distq.events import BlockDone
from distq.methods.affine import leaves_of
from distq.methods.weights import Weights, is_float
from distq.plan import macs
from distq.run import command, inputs, log
from distq.run.journal import Journal
from distq.run.output import Finished
from distq.run.preparation import Prepared
from distq.run.report import QuantizeReport
from distq.run.timing import timed
from distq.settings import Precision, QuantizeSettings
from distq.sources import companions, misreadings
from distq.sources.config import Config
from distq.sources.identity import folder_digest
from distq.tracing.model import TracedModel


@timed("files")
def publish(
    job: Prepared, finished: Finished, source: TracedModel, training: dict[str, Any]
) -> QuantizeReport:
    """training: see `Provenance`."""
    folder = source.folder
    network = source.network
    settings = job.settings
    journal = job.output.journal
    plan, precisions = finished.plan, finished.plan.precisions
    # As they are stored, which an earlier release may have chosen.
    lazy = {name: a for part in finished.parts for name, a in journal.peek(part).arrays.items()}
    layers, shares = network.precisions_in(lazy), defaultdict[Precision, float](float)
    for path, precision in layers.items():
        shares[precision] += math.prod(network.layers[path].shape) / network.weight_count
    with journal.workspace.publishing(settings.overwrite) as staged:
        stored = shards.write_weights(staged, _arrays(journal, finished, source))
        copies = companions.read(folder, settings.trust_remote_code)
        writer.write_small_files(staged, copies, _config(source, finished, layers))
        made = QuantizeReport(
            preset=settings.preset,
            recipe=plan.recipe,
            precision=max(shares, key=shares.__getitem__),
            dtype=precisions.dtype,
            seed=settings.seed,
            size_bytes=stored,
            bits_per_weight=8 * sum(a.nbytes for a in lazy.values()) / network.weight_count,
            layer_notes=precisions.notes,
            calibration=job.corpus.part(plan.train).identity() if plan.train else None,
            held_out=job.corpus.part(plan.held_out).identity(),
            quality=finished.quality,
            baseline=finished.baseline,
            blocks=[BlockDone(i, **journal.peek(f"block-{i}").facts) for i in range(network.depth)],
            fits=macs.fitting(stored, macs.CacheSize.of(source, precisions)),
        )
        provenance = Provenance(
            source=folder.name,
            revision=folder.revision,
            job=job.fingerprint,
            shards={},
            report=dataclasses.asdict(made),
            # Held-out windows chose between stages, so they count as calibration text too.
            calibration_marks=job.corpus.marks() if plan.train else "",
            adapter=str(folder.adapter.file.parent)
            if folder.adapter and settings.adapter_path
            else None,
            basis=source.rotation.as_json() if source.rotation else None,
            inputs=inputs.digests(folder, copies),
            source_digest=folder_digest(folder) if folder.revision else None,
            has_draft=bool(source.files.draft_names()),
            training=training,
        ).describing(staged)
        provenance.write(staged)
        caveats = [
            swift.obstacle(folder, layers),
            *misreadings.check(folder.name, folder.config, True),
        ]
        about = card.About(
            command=command.of(settings, folder, plan, job.corpus),
            width=f"{made.bits_per_weight:.2f} bits a weight" if plan.target else _width(settings),
            shares=shares,
            vision=bool(source.files.tower),
            caveats=list(filter(None, caveats)),
            verdict=verdict_to_publish(made.quality),
        )
        card.write(staged, folder, provenance, about)
        if broken := contract.violations(staged):
            raise DistqError(
                f"The new checkpoint was not put in place, as loaders would refuse it: {broken[0]} "
                "This is a fault in distq; the finished blocks are kept."
            )
        log.keep_private(journal.workspace.output, provenance)
    return made


def _width(settings: QuantizeSettings) -> str:
    return f"{settings.bits}-bit" if settings.mode == "affine" else settings.mode.upper()


def _arrays(journal: Journal, finished: Finished, source: TracedModel) -> Iterator[Weights]:
    """All that is stored, a part at a time."""
    for part in finished.parts:
        arrays = swift.joined(source.folder.config, journal.load(part).arrays)
        for copy, path in source.files.copies.items():
            arrays |= {f"{copy}.{leaf}": array for leaf, array in leaves_of(arrays, path).items()}
        yield arrays
    with mx.stream(mx.cpu):  # no GPU work may wait on the disk
        carried = source.files.carried(dtype := finished.plan.precisions.dtype)
        for name, array in carried.items() if dtype == "float16" else ():
            if is_float(array) and not mx.isfinite(array).all():
                raise DistqError(f"{name} overflows float16. Pass --dtype bfloat16 --restart.")
    yield carried


def _config(source: TracedModel, finished: Finished, layers: dict[str, Precision]) -> Config:
    config, tower, precisions = source.folder.config, source.files.tower, finished.plan.precisions
    layers = {path: layers[path] for path in source.network.layers if path in layers}
    layers |= {a: layers[p] for a, p in (tower.aliases if tower else {}).items() if p in layers}
    layers |= {alias: layers[path] for alias, path in swift.aliases(config, list(layers))}
    return writer.quantized_config(
        config, precisions.commonest, layers, precisions.dtype, bool(tower)
    )
