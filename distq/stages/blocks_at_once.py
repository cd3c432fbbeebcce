"""All ranks calibrate each block. Then one rank gets its windows, and tunes it alone."""

import itertools
from dataclasses import replace

from distq.cluster import Cluster
from distq.events import BlockDone, Event, Listener, Notice, Progress, Replayed
from distq.methods import descent
from distq.plan.planning import PartPlan, Plan
from distq.run.entries import Entry
from distq.run.journal import Journal
from distq.run.timing import timed
from distq.stages import block, survey, targets, tuning
from distq.stages.result import BlockResult
from distq.tracing.anatomy import Anatomist
from distq.tracing.model import TracedModel
from distq.tracing.network import Network
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream


def quantize(
    source: TracedModel,
    original: Stream,
    quantized: Stream,
    anatomist: Anatomist,
    plan: Plan,
    journal: Journal,
    caches: Budget,
    cluster: Cluster,
    report: Listener,
) -> tuple[Stream, Stream, list[BlockDone]]:
    """Every block, in rounds. Returns both streams at the head."""
    network, blocks = source.network, []
    for group in descent.in_groups(network.depth, plan.sharing.blocks_at_once):
        report(Progress("Blocks", group.start, network.depth))
        resumed = list(itertools.takewhile(bool, (journal.resume(f"block-{i}") for i in group)))
        mine, ahead = [], quantized
        for turn, index in enumerate(group):
            wanted = targets.run_source(source, original, anatomist, plan.recipe, caches)
            journal.check_source(f"block-{index}", wanted.block.stored())
            original, part = wanted.after, plan.of(index, network)
            if len(resumed) < len(group):
                grams = survey.grams_of(index, journal, plan)
                result = block.calibrate(wanted, ahead, grams, part, cluster, report)
                mine += _handed_to(cluster.owner(turn), result, part, cluster)
                if index != group[-1]:
                    with timed("advancing"):
                        weights = {**network.load(result.stored), **result.unpacked.expand()}
                        ahead = ahead.advanced(weights, result.cached)
                del result, grams
            del wanted
        tuned = _tuned(mine, plan, network, cluster, report) if len(resumed) < len(group) else {}
        for index, earlier in itertools.zip_longest(group, resumed):
            entry = earlier or journal.record(f"block-{index}", tuned.pop(index))
            blocks.append(BlockDone(index, **entry.facts))
            report(Replayed(index) if earlier else blocks[-1])
            with timed("advancing"):
                quantized = quantized.advanced(network.load(entry.arrays))
    return original, quantized, blocks


@timed("exchange")
def _handed_to(
    owner: int, result: BlockResult, plan: PartPlan, cluster: Cluster
) -> list[BlockResult]:
    """On the owner, the result with the windows that tuning will use."""
    objective = result.objective
    batches = descent.batches(len(plan.train), plan.batch, (plan.seed, objective.entering.index))
    used = itertools.chain(*itertools.islice(batches, plan.recipe.tesseraq_steps), plan.held_out)
    windows = dict.fromkeys(sorted(set(used)), owner)
    entering, wanted = (s.moved(windows, cluster) for s in (objective.entering, objective.wanted))
    objective = replace(objective, entering=entering, wanted=wanted)
    return [replace(result, objective=objective, cached=None)] * (owner == cluster.rank)


def _tuned(
    mine: list[BlockResult], plan: Plan, network: Network, cluster: Cluster, report: Listener
) -> dict[int, Entry]:
    """Every rank's blocks by index. Uses up `mine`."""
    events: list[Event] = []
    done = {}
    while mine:
        index = mine[0].objective.entering.index
        part, told = plan.of(index, network), events.append if cluster.rank else report
        done[index] = tuning.tune(mine.pop(0), part, Cluster(), told).entry(part)
    with timed("exchange"):
        notices = [event for event in events if isinstance(event, Notice)]
        for notice in itertools.chain(*cluster.all_gather(notices)):
            report(notice)
        facts = cluster.all_gather({index: entry.facts for index, entry in done.items()})
        arrays = cluster.share({n: a for entry in done.values() for n, a in entry.arrays.items()})
    return {
        index: Entry({n: a for n, a in arrays.items() if network.part_of(n) == index}, told)
        for theirs in facts
        for index, told in theirs.items()
    }
