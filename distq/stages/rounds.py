"""A round of blocks: one that all ranks tune together, or several that they tune at once."""

import functools
import itertools
from dataclasses import replace

from distq.checkpoint.journal import Entry
from distq.events import Event, Notice
from distq.methods import descent
from distq.models.streams import Stream
from distq.stages.block import Known, calibrate_block, stacks_of, tune_block
from distq.stages.context import Context
from distq.stages.survey import BLOCK_OUTPUT, Survey
from distq.stages.targets import Objective, SourceWalk


class Round:
    """Does its work when an entry is first asked for, which the journal may make needless."""

    def __init__(
        self, context: Context, blocks: range, walk: SourceWalk, quantized: Stream, survey: Survey
    ) -> None:
        self._context, self._blocks, self._walk, self._survey = context, blocks, walk, survey
        self._start = quantized
        self._known: tuple[Entry, Known] | None = None

    def entry(self, index: int) -> Entry:
        return self._entries[index]

    def advance(self, quantized: Stream, block: Entry) -> Stream:
        known = self._known[1] if self._known and self._known[0] is block else None
        with self._context.timed("advancing"):
            return quantized.advanced(self._context.network.load(block.arrays), known)

    @functools.cached_property
    def _entries(self) -> dict[int, Entry]:
        return self._together() if len(self._blocks) == 1 else self._at_once()

    def _together(self) -> dict[int, Entry]:
        context, index = self._context, self._blocks.start
        grams, targets = self._survey.grams(index), self._walk.next_targets()
        objective = Objective(self._start, targets.after, grams.get(BLOCK_OUTPUT))
        outcome, known = calibrate_block(context, targets, objective, grams)
        stacks = stacks_of(context, targets)
        del targets, grams
        tuned = tune_block(context, objective, outcome, stacks)
        entry = tuned.entry(context)
        self._known = (entry, known) if known and tuned.kept == outcome.kept else None
        return {index: entry}

    def _at_once(self) -> dict[int, Entry]:
        """All ranks calibrate each block. Then one rank gets its windows, and tunes it alone."""
        context, cluster, quantized = self._context, self._context.cluster, self._start
        mine = []
        for index in self._blocks:
            grams, targets = self._survey.grams(index), self._walk.next_targets()
            objective = Objective(quantized, targets.after, grams.get(BLOCK_OUTPUT))
            outcome, known = calibrate_block(context, targets, objective, grams)
            owner = cluster.owner(index - self._blocks.start)
            with context.timed("exchange"):
                windows = dict.fromkeys(self._windows_tuned_on(index), owner)
                entering, wanted = (s.moved(windows, cluster) for s in (quantized, targets.after))
            if owner == cluster.rank:
                moved = Objective(entering, wanted, objective.gram)
                mine.append((moved, outcome, stacks_of(context, targets)))
            if index != self._blocks[-1]:
                version = outcome.version
                with context.timed("advancing"):
                    weights = {**context.network.load(version.stored), **version.draft.expand()}
                    quantized = quantized.advanced(weights, known)
            del targets, objective, outcome, known

        events: list[Event] = []
        alone = replace(
            context.alone(), report=context.report if cluster.rank == 0 else events.append
        )
        done = {work[0].entering.index: tune_block(alone, *work).entry(alone) for work in mine}
        with context.timed("exchange"):
            notices = [event for event in events if isinstance(event, Notice)]
            for notice in itertools.chain(*cluster.all_gather(notices)):
                context.report(notice)
            facts = cluster.all_gather({index: entry.facts for index, entry in done.items()})
            arrays = cluster.share({n: a for e in done.values() for n, a in e.arrays.items()})
        part_of = context.network.part_of
        return {
            index: Entry({name: a for name, a in arrays.items() if part_of(name) == index}, told)
            for theirs in facts
            for index, told in theirs.items()
        }

    def _windows_tuned_on(self, index: int) -> list[int]:
        context, settings = self._context, self._context.settings
        batches = descent.batches(len(context.train), settings.batch_size, (settings.seed, index))
        used = itertools.islice(batches, context.recipe.tesseraq_steps)
        return sorted({*itertools.chain(*used), *context.held_out})
