"""Take the source's stream to the start of each run of blocks, and hand it to the run's owner."""

from distq.cluster import Cluster
from distq.events import Listener, Progress
from distq.plan.planning import Plan
from distq.run.handover import Errands
from distq.run.journal import Journal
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
    plan: Plan,
    journal: Journal,
    scouts: Cluster,
    report: Listener,
) -> Stream:
    """Returns the stream at the last run's start: all its windows on rank 0, and none elsewhere."""
    *runs, (_, last) = plan.sharing.layout.runs(source.network.depth).items()
    for owner, run in runs:
        errands.brief(owner, stream, anatomist.probe)
        for index in run:
            if owner == scouts.rank:
                source.supply.keep(index)
            block = source.read_block(index, stream.budget, -1 if index + 1 in last else index + 1)
            journal.check_source(f"block-{index}", block.stored())
            weights = block.load()
            anatomist.skip(weights)
            stream = stream.advanced(weights)
            del block, weights
            errands.take_in(index + 1)
            report(Progress("Scouting", index + 1, last.start))
    return errands.gathered(stream)
