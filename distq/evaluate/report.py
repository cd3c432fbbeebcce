"""All that is known of a checkpoint: the terminal, `--json` and the page are drawn from this."""

from dataclasses import dataclass

from distq.calibration.corpus import TextIdentity
from distq.evaluate.parts import PartError, WorstPart
from distq.evaluate.passages import Passage
from distq.evaluate.quality import Quality
from distq.evaluate.storage import StoredLayer
from distq.events import BlockDone
from distq.generate.trial import Trial


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """source: None if there was nothing to compare with.

    failures: the checks that it did not pass. problems: what some loader would refuse in its files.
    blocks: each stage's loss, as distq recorded them when it made the checkpoint.
    passages, source_generation: found only for a page.
    """

    checkpoint: str
    source: str | None
    size_bytes: int
    bits_per_weight: float
    text: TextIdentity
    quality: Quality
    failures: list[str]
    problems: list[str]
    worst_part: WorstPart | None
    parts: list[PartError]
    blocks: list[BlockDone]
    layers: list[StoredLayer]
    passages: list[Passage]
    generation: Trial
    source_generation: Trial | None

    @property
    def exit_status(self) -> int:
        return status_for(self.failures)


def status_for(failures: list[str]) -> int:
    return 3 if failures else 0
