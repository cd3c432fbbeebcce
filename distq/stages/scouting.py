"""Take the source's stream to the start of each run of blocks, and hand it to the run's owner."""

from distq.cluster import Cluster
from distq.events import Progress
from distq.run.handover import Errands
from distq.run.size import Size
from distq.run.timing import timed
from distq.tracing.anatomy import Anatomist
from distq.tracing.model import TracedModel
from distq.tracing.streams import Stream


@timed("scouting")
def scout(
    source: TracedModel,
    stream: Stream,
    anatomist: Anatomist,
    errands: Errands,
    size: Size,
    scouts: Cluster,
) -> Stream:
    """Returns the stream at the last run's start: all its windows on rank 0, and none elsewhere."""
    *runs, (_, last) = size.plan.sharing.layout.runs(source.network.depth).items()
    for owner, run in runs:
        errands.brief(owner, stream, anatomist.probe)
        for index in run:
            if owner == scouts.rank:
                source.supply.keep(index)
            then = -1 if index + 1 in last else index + 1
            check = Size.checker([size], f"block-{index}")
            block = source.read_block(index, stream.budget, then, check)
            weights = block.load()
            anatomist.skip(weights)
            stream = stream.advanced(weights)
            del block, weights
            errands.take_in(index + 1)
            size.report(Progress("Scouting", index + 1, last.start))
    return errands.gathered(stream)
