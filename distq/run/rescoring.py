"""Score a family's sizes on one text, where their own jobs held out different ones."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from distq.backend import kernels
from distq.calibration.corpus import Corpus, Reader, window_length
from distq.checkpoint import card
from distq.checkpoint.provenance import read_provenance
from distq.evaluate import marks, memory
from distq.evaluate.quality import summarize, verdict_to_publish
from distq.evaluate.walk import Walk
from distq.events import Info, Listener
from distq.run.report import QuantizeReport
from distq.settings import QuantizeSettings
from distq.settings.data import SCORING_LENGTH
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel


@kernels.own_traces()
def on_one_text(
    made: dict[Path, QuantizeReport],
    settings: QuantizeSettings,
    models: Sequence[TracedModel],
    report: Listener,
) -> list[QuantizeReport]:
    """made: by output. models: the source, and then each output. Records and cards are updated."""
    report(Info("The sizes held out different text, so all are scored again on one."))
    (source, *checkpoints), cluster = models, models[0].cluster
    corpus = cluster.lead(lambda: _unseen(list(made), settings, source.folder, report))
    for model in models:
        model.fetch()
    budget = memory.fit(models, corpus.windows.shape[1], cluster)
    walk, scored = Walk(source, corpus.windows, cluster, report, budget), []
    for own, checkpoint in zip(made.values(), checkpoints, strict=True):
        quality = summarize(walk.scores_alone(checkpoint), corpus.kinds, corpus.turns)
        scored.append(replace(own, held_out=corpus.identity(), quality=quality, baseline=None))
    cluster.lead(lambda: list(map(_store, made, scored)))
    return scored


def _unseen(
    outputs: list[Path], settings: QuantizeSettings, folder: ModelFolder, report: Listener
) -> Corpus:
    trusted, records = settings.trust_remote_code, filter(None, map(read_provenance, outputs))
    avoided = marks.of_all(records, settings, folder, trusted, report)
    length = window_length(folder, settings.sequence_length, SCORING_LENGTH) - 1
    reader = Reader(folder, trusted, report)
    corpus = reader.in_full(settings, settings.held_out_samples, length, settings.seed, avoided)
    return corpus.with_chats_apart()


def _store(output: Path, scored: QuantizeReport) -> None:
    record = read_provenance(output)
    assert record is not None
    training = {key: value for key, value in record.training.items() if key != "kl_before"}
    record = replace(record, report=asdict(scored), training=training)  # that was of other text
    card.set_section(output, card.QUALITY, card.quality(record, verdict_to_publish(scored.quality)))
    record.write(output)
