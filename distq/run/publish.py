"""Put the finished parts together as a checkpoint, with an account of the job. On rank 0."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx

from distq.checkpoint import card, contract, shards, swift, writer
from distq.checkpoint.provenance import Provenance
from distq.errors import DistqError
from distq.evaluate.quality import verdict_to_publish
from distq.evaluate.report import Findings
from distq.evaluate.storage import stored_layers
from distq.methods.affine import LEAVES
from distq.methods.weights import Weights, is_float
from distq.plan import macs
from distq.plan.planning import Plan
from distq.plan.precisions import Precisions
from distq.run import command, inputs, log
from distq.run.journal import Journal
from distq.run.preparation import Prepared
from distq.run.report import QuantizeReport
from distq.run.size import Size
from distq.run.timing import timed
from distq.settings import Precision, QuantizeSettings
from distq.sources import companions, misreadings
from distq.sources.folder import Config, locate
from distq.tracing.model import TracedModel


@timed("files")
def publish(job: Prepared, size: Size, source: TracedModel) -> QuantizeReport:
    folder, files, language = source.folder, source.files, list[int]()
    settings, plan, journal = job.settings, size.plan, size.journal
    with journal.workspace.publishing(settings.overwrite) as staged:
        layers: dict[str, Precision] = {}
        arrays = _arrays(journal, size.parts, source, plan.precisions.dtype, language, layers)
        stored = shards.write_weights(staged, arrays)
        copies = companions.read(folder, settings.trust_remote_code)
        writer.write_small_files(staged, copies, _config(source, plan.precisions, layers))
        cache = macs.CacheSize.of(source, plan.precisions)
        made = dataclasses.replace(
            QuantizeReport.of(settings, size, job.corpus),
            precision=_commonest(layers, source),
            size_bytes=stored,
            bits_per_weight=8 * sum(language) / source.network.weight_count,
            fits=macs.fitting(stored, cache),
        )
        provenance = Provenance(
            source=folder.name,
            revision=folder.revision,
            job=size.job,
            shards={},
            report=dataclasses.asdict(made),
            # Held-out windows chose between stages, so they count as calibration text too.
            calibration_marks=job.corpus.marks() if plan.train else "",
            adapter=str(folder.adapter.file.parent)
            if folder.adapter and settings.adapter_path
            else None,
            basis=source.rotation.as_json() if source.rotation else None,
            inputs=inputs.digests(folder, copies),
            has_draft=bool(files.draft_names()),
        ).describing(staged)
        provenance.write(staged)
        card.write(staged, folder, provenance, _about(job, plan, made, source, layers))
        if broken := contract.violations(staged):
            raise DistqError(
                f"The new checkpoint was not put in place, as loaders would refuse it: {broken[0]} "
                "This is a fault in distq; the finished blocks are kept."
            )
        log.keep_private(journal.workspace.output, provenance)
    return made


def _commonest(layers: dict[str, Precision], source: TracedModel) -> Precision:
    return max(shares := _shares(layers, source), key=shares.__getitem__)


def _shares(layers: dict[str, Precision], source: TracedModel) -> dict[Precision, float]:
    """Of the language model's weights."""
    network, shares = source.network, defaultdict[Precision, float](float)
    for path, precision in layers.items():
        shares[precision] += math.prod(network.layers[path].shape) / network.weight_count
    return shares


def _about(
    job: Prepared,
    plan: Plan,
    made: QuantizeReport,
    source: TracedModel,
    layers: dict[str, Precision],
) -> card.About:
    folder = source.folder
    caveats = [swift.obstacle(folder, layers), *misreadings.check(folder.name, folder.config, True)]
    return card.About(
        command=command.of(job.settings, folder, plan, job.corpus),
        is_mixed=plan.target is not None,
        shares=_shares(layers, source),
        vision=bool(source.files.tower),
        caveats=list(filter(None, caveats)),
        verdict=verdict_to_publish(made.quality),
    )


def findings_of(made: QuantizeReport, settings: QuantizeSettings) -> Findings:
    """A job's own figures, for its review. Only a page needs the layers."""
    trusted = settings.trust_remote_code
    return Findings(
        checkpoint=settings.mlx_path,
        source=settings.model,
        size_bytes=made.size_bytes,
        bits_per_weight=made.bits_per_weight,
        dtype=made.dtype,
        text=made.held_out,
        why_this_text="It was held out: no weight was fitted to it.",
        quality=made.quality,
        blocks=made.blocks,
        layers=stored_layers(locate(settings.mlx_path), trusted) if settings.report else [],
    )


def _arrays(
    journal: Journal,
    parts: list[str],
    source: TracedModel,
    dtype: str,
    sizes: list[int],
    layers: dict[str, Precision],
) -> Iterator[Weights]:
    """All that is stored. `sizes` gains each language part's bytes, and `layers` its precisions."""
    files = source.files
    for part in parts:
        arrays = journal.load_here(part).arrays
        sizes.append(sum(array.nbytes for array in arrays.values()))
        layers |= source.network.precisions_in(arrays)
        arrays = swift.joined(source.folder.config, arrays) | {
            f"{copy}.{leaf}": arrays[f"{path}.{leaf}"]
            for copy, path in files.copies.items()
            for leaf in LEAVES
            if f"{path}.{leaf}" in arrays
        }
        yield arrays
    with mx.stream(mx.cpu):  # no GPU work may wait on the disk
        carried = files.carried(dtype)
        for name, array in carried.items() if dtype == "float16" else ():
            if is_float(array) and not mx.isfinite(array).all():
                raise DistqError(f"{name} overflows float16. Pass --dtype bfloat16 --restart.")
    yield carried


def _config(source: TracedModel, precisions: Precisions, layers: dict[str, Precision]) -> Config:
    """layers: as they are stored, which an earlier release may have chosen."""
    config, tower = source.folder.config, source.files.tower
    layers = {path: layers[path] for path in source.network.layers if path in layers}
    layers |= {a: layers[p] for a, p in (tower.aliases if tower else {}).items() if p in layers}
    layers |= {alias: layers[path] for alias, path in swift.aliases(config, list(layers))}
    return writer.quantized_config(
        config, precisions.commonest, layers, precisions.dtype, bool(tower)
    )
