"""All that is known of a checkpoint: the terminal, `--json` and the page are drawn from this."""

from dataclasses import dataclass, field

from distq.calibration.corpus import TextIdentity
from distq.evaluate.baseline import Baseline
from distq.evaluate.behaviour import Behaviour
from distq.evaluate.parts import PartError, WorstPart
from distq.evaluate.passages import Passage
from distq.evaluate.quality import Quality
from distq.evaluate.replies import Difference
from distq.evaluate.storage import StoredLayer
from distq.events import BlockDone
from distq.generate.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What was measured. source: None if there was nothing to compare with.

    blocks: each stage's loss, as distq recorded them when it made the checkpoint.
    passages, replies: found only for a page. why_this_text: in a sentence.
    dtype: the float type that the checkpoint runs in.
    """

    checkpoint: str
    source: str | None
    size_bytes: int
    bits_per_weight: float
    dtype: str
    text: TextIdentity
    why_this_text: str
    quality: Quality
    blocks: list[BlockDone]
    layers: list[StoredLayer]
    parts: list[PartError] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    replies: list[Difference] = field(default_factory=list)
    baseline: Baseline | None = None


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Findings):
    """failures: the checks that it did not pass. problems: what some loader would refuse.

    warning: why the figures cannot be relied on. source_revision: None for a folder.
    """

    failures: list[str]
    problems: list[str]
    behaviour: Behaviour | None
    worst_part: WorstPart | None
    generation: Trial
    source_generation: Trial | None
    source_revision: str | None
    source_size_bytes: int | None
    warning: str | None

    @property
    def exit_status(self) -> int:
        return 3 if self.failures else 0
