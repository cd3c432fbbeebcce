"""Put the finished parts together as a checkpoint, with an account of the job. On rank 0."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx

from distq.checkpoint import card, contract, shards, swift, writer
from distq.checkpoint.provenance import Provenance, shard_checksums, shard_sizes
from distq.errors import DistqError
from distq.evaluate.quality import too_few_tokens
from distq.evaluate.report import Findings
from distq.evaluate.storage import stored_layers
from distq.methods.affine import LEAVES
from distq.methods.weights import Weights
from distq.plan import macs
from distq.plan.precisions import Precisions
from distq.run import log
from distq.run.fingerprint import NO_EFFECT
from distq.run.journal import Journal
from distq.run.preparation import Prepared
from distq.run.report import QuantizeReport
from distq.run.size import Size
from distq.run.timing import timed
from distq.settings import Precision, QuantizeSettings
from distq.sources import drafts
from distq.sources.folder import LOCAL, Config, locate
from distq.tracing.model import TracedModel


@timed("files")
def publish(job: Prepared, size: Size, source: TracedModel) -> QuantizeReport:
    folder, files, language = source.folder, source.files, list[int]()
    settings, plan, journal = job.settings, size.plan, size.journal
    with journal.workspace.publishing(settings.overwrite) as staged:
        layers: dict[str, Precision] = {}
        arrays = _arrays(journal, size.parts, source, plan.precisions.dtype, language, layers)
        stored = shards.write_weights(staged, arrays)
        if names := files.draft_names():
            with mx.stream(mx.cpu):
                shards.write_apart(staged / drafts.DRAFT_FILE, drafts.opened(folder, names))
        writer.write_small_files(staged, folder, _config(source, plan.precisions, layers))
        cache = macs.CacheSize.of(source, plan.precisions)
        made = dataclasses.replace(
            QuantizeReport.of(settings, size, job.corpus),
            precision=_commonest(layers, source),
            size_bytes=stored,
            bits_per_weight=8 * sum(language) / source.network.weight_count,
            fits=macs.fitting(stored, cache),
        )
        provenance = Provenance(
            source=folder.public_name,
            revision=folder.revision,
            job=size.job,
            shards=shard_sizes(staged),
            checksums=shard_checksums(staged),
            report=dataclasses.asdict(made),
            # Held-out windows chose between stages, so they count as calibration text too.
            calibration_marks=job.corpus.marks() if plan.train else "",
            adapter=LOCAL + folder.adapter.file.parent.name if folder.adapter else None,
            basis=source.rotation.as_json() if source.rotation else None,
            files=sorted(str(f.relative_to(staged)) for f in staged.rglob("*") if f.is_file()),
        )
        provenance.write(staged)
        card.write(staged, folder, provenance, _about(job, made, source, layers))
        if broken := contract.violations(staged):
            raise DistqError(
                f"The new checkpoint was not put in place, as loaders would refuse it: {broken[0]} "
                "This is a fault in distq; the finished blocks are kept."
            )
        paths = {} if folder.revision else {size.job["model"]: folder.name}
        if folder.adapter:
            paths[folder.adapter.digest] = str(folder.adapter.file.parent)
        log.note_paths(journal.workspace.output, paths)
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
    job: Prepared, made: QuantizeReport, source: TracedModel, layers: dict[str, Precision]
) -> card.About:
    settings = job.settings
    shaping = (
        field.name
        for field in dataclasses.fields(settings)
        if field.name not in (*NO_EFFECT, "model", "parallel", "context")
    )
    return card.About(
        settings=settings,
        shaping=(*shaping, "trust_remote_code", "allow_misreading"),
        shares=_shares(layers, source),
        vision=bool(source.files.tower),
        caveat=swift.obstacle(source.folder, layers),
        verdict=None if too_few_tokens(made.quality) else made.quality.verdict,
    )


def findings_of(made: QuantizeReport, settings: QuantizeSettings) -> Findings:
    """A job's own figures, for its review. Only a page needs the layers."""
    trusted = settings.trust_remote_code
    return Findings(
        checkpoint=settings.mlx_path,
        source=settings.model,
        size_bytes=made.size_bytes,
        bits_per_weight=made.bits_per_weight,
        text=made.held_out,
        why_this_text=(
            "It was drawn with the calibration text, and held out: no weight was fitted to it."
            if made.calibration
            else "This preset needs no calibration, so it is a sample of --data."
            if settings.data
            else "This preset needs no calibration, and no --data was given."
        ),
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
