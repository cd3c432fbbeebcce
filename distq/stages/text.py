"""The windows that a job calibrates on, followed by those that it holds out."""

from distq.calibration.corpus import Corpus, Reader, window_length
from distq.events import Listener
from distq.models.folder import ModelFolder
from distq.settings import QuantizeSettings


def samples_the_model(settings: QuantizeSettings) -> bool:
    return any(source.name == "self" for source in settings.sources)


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
