"""The windows that a job calibrates on, followed by those that it holds out."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from distq.calibration.corpus import Corpus, Reader, window_length
from distq.cluster import Cluster
from distq.events import Info, Listener
from distq.plan.planning import Plan
from distq.run.entries import Entry
from distq.run.timing import timed
from distq.settings import QuantizeSettings
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel


@timed("files")
def draw(
    settings: QuantizeSettings, source: TracedModel, cluster: Cluster, report: Listener
) -> Corpus:
    """Before the weights are downloaded, unless the model writes the text."""
    if settings.samples_the_model:
        source.fetch()  # its messages about damaged weights are clearer than the sampler's
    return cluster.lead(lambda: read_corpus(settings, source.folder, report))


def read_corpus(settings: QuantizeSettings, folder: ModelFolder, report: Listener) -> Corpus:
    length = window_length(folder, settings.sequence_length, settings.default_sequence_length)
    reader = Reader(folder, settings.trust_remote_code, report)
    if settings.needs_calibration:
        count = settings.num_samples + settings.held_out_samples
    elif settings.data is not None:
        count = settings.held_out_samples
    else:
        return reader.built_in(length)
    return reader.for_calibration(settings, count, length, settings.seed)


def entry(corpus: Corpus, recipe: Mapping[str, object]) -> Entry:
    """recipe: the settings that --time chose, on which the windows depend."""
    facts = {"name": corpus.name, "records": list(corpus.record_marks), "kinds": list(corpus.kinds)}
    return Entry(
        {"windows": mx.array(corpus.windows)}, facts | ({"recipe": recipe} if recipe else {})
    )


def recalled(text: Entry) -> Corpus:
    records, kinds = (tuple(text.facts.get(key, ())) for key in ("records", "kinds"))
    return Corpus(text.facts["name"], np.array(text.arrays["windows"]), records, kinds)


def announce(corpus: Corpus, plan: Plan, report: Listener) -> None:
    counts = f"{len(plan.train)} calibration and {len(plan.held_out)} held-out windows"
    report(Info(f"Text: {corpus.name}, {counts} of {corpus.windows.shape[1]} tokens."))
    report(Info("If this run stops, the same command carries on where it was."))
