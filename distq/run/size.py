"""One checkpoint in the making, as it stands between two steps of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from distq.evaluate.quality import Quality
from distq.events import BlockDone, Listener
from distq.methods.weights import Weights
from distq.plan.planning import Plan
from distq.run.entries import checksum
from distq.run.fingerprint import Fingerprint
from distq.run.handover import Deputy
from distq.run.journal import Journal
from distq.tracing.model import Check
from distq.tracing.streams import Stream


@dataclass
class Size:
    """chain: where its next block is journaled. stream: the quantized one.

    held_out: where the first run of blocks left those windows, if the stream began again after it.
    parts: the journal's entries that hold the model, once it is whole. scores: that model's.
    """

    job: Fingerprint
    plan: Plan
    journal: Journal
    chain: Journal | Deputy
    report: Listener
    stream: Stream = field(init=False)
    held_out: Stream | None = None
    blocks: list[BlockDone] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    scores: Quality | None = None

    @staticmethod
    def checker(sizes: "list[Size]", part: str) -> Check:
        """Holds what is read of a part to what each size was begun from."""

        def check(arrays: Iterable[Weights]) -> None:
            found = checksum(arrays)
            for size in sizes:
                size.chain.check_source(part, found)

        return check
