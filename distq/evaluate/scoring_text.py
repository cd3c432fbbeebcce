"""The text that a checkpoint is scored on."""

from distq.calibration.corpus import Corpus, Reader, scoring_length
from distq.errors import DistqError
from distq.events import Listener
from distq.settings import VerifySettings
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_tokenizer


def read_scoring_text(
    settings: VerifySettings,
    checkpoint: ModelFolder,
    source: ModelFolder,
    marks: str,
    report: Listener,
) -> Corpus:
    """Without a source to compare with, pass the checkpoint as `source`."""
    length = scoring_length(source, settings, settings.sequence_length)
    reader = Reader(source, settings.trust_remote_code, report)
    vocabulary = load_tokenizer(checkpoint, settings.trust_remote_code).get_vocab()
    if vocabulary != reader.tokenizer.get_vocab():
        raise DistqError(
            f"{checkpoint.name} and {source.name} have different tokenizers, so their outputs "
            "do not compare. Give --source the model that the checkpoint was made from."
        )
    return reader.for_scoring(settings, settings.num_samples, length, settings.seed, marks)
