"""Score a checkpoint against its source, one block at a time, with windows shared over ranks."""

from dataclasses import dataclass

import numpy as np

from distq.calibration.corpus import TextIdentity
from distq.checkpoint.record import read_record
from distq.cluster import Cluster
from distq.errors import DistqError, UsageError
from distq.evaluate.quality import Quality, measure
from distq.evaluate.text import read_scoring_text
from distq.events import Listener, Progress
from distq.methods.draft import Weights
from distq.models.folder import ModelFolder, locate
from distq.models.shared import SharedModel
from distq.models.streams import Stream
from distq.settings import VerifySettings


@dataclass(frozen=True)
class VerifyReport:
    checkpoint: str
    source: str
    size_bytes: int
    bits_per_weight: float
    text: TextIdentity
    quality: Quality


def verify(settings: VerifySettings, cluster: Cluster, report: Listener) -> VerifyReport:
    checkpoint_folder, source_folder, marks = cluster.lead(lambda: _locate(settings))
    checkpoint = SharedModel(checkpoint_folder, settings.trust_remote_code, cluster)
    source = SharedModel(source_folder, settings.trust_remote_code, cluster)
    checkpoint.fetch()
    corpus = cluster.lead(
        lambda: read_scoring_text(settings, checkpoint_folder, source_folder, marks, report)
    )
    source.fetch()

    inputs = corpus.windows[:, :-1]
    quantized, size = _run(checkpoint, inputs, "Running the checkpoint", cluster, report)
    original, _ = _run(source, inputs, "Running the source", cluster, report)
    quality = measure(original, quantized, corpus.windows, cluster)
    return VerifyReport(
        settings.checkpoint,
        source_folder.name,
        size,
        8 * size / checkpoint.network.weight_count,
        corpus.identity(),
        quality,
    )


def _locate(settings: VerifySettings) -> tuple[ModelFolder, ModelFolder, str]:
    checkpoint = locate(settings.checkpoint)
    record = read_record(checkpoint.path)
    marks = record.calibration_marks if record else ""
    if settings.source is not None:
        return checkpoint, locate(settings.source, settings.revision), marks
    if record is None:
        raise UsageError(f"{settings.checkpoint} does not record its source. Pass --source MODEL.")
    try:
        return (checkpoint, locate(record.source, settings.revision or record.revision), marks)
    except DistqError as error:
        raise DistqError(f"{error} If the source has moved, pass --source.") from error


def _run(
    model: SharedModel, windows: np.ndarray, task: str, cluster: Cluster, report: Listener
) -> tuple[Stream, int]:
    """The stream after the last block, and the bytes that the model stores."""
    network = model.network
    stream = Stream.begin(network, model.read(None), windows, cluster)
    size = _bytes(stream.outer)
    for index in range(network.depth):
        stored = model.read(index)
        size += _bytes(stored)
        stream = stream.advanced(network.expand(stored))
        report(Progress(task, index + 1, network.depth))
    return stream, size


def _bytes(stored: Weights) -> int:
    return sum(array.nbytes for array in stored.values())
