"""`--time`: spend wall-clock time where it lowers KL most.

The gains are those that `docs/quality.md` gives for each stage. They need only rank the recipes.
"""

import bisect
import functools
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from distq.calibration.corpus import window_length
from distq.errors import UsageError
from distq.events import Info, Listener
from distq.plan import cost, layouts, machines, memory, planning, sharing
from distq.plan.announcement import duration
from distq.plan.machines import Machine
from distq.plan.work import Work
from distq.settings import PRESETS, QuantizeSettings, Recipe, flag
from distq.settings.quantize import DEFAULT_LENGTH, held_out_of
from distq.tracing.model import TracedModel

_LEAST_WINDOWS, _MOST_TOKENS = 8, 2**26
_EPOCHS = (0, 0.25, 0.5, 0.75, 1, 1.33, 2, 3, 4, 6)
# The output Fisher, ADMM's steps, and the passes over the text of TesseraQ and distillation.
Stages = tuple[float, ...]
_OPTIONS = ((0, 1), (0, 12, 24, 48, 96), _EPOCHS, _EPOCHS)
_SPENT = 0.95  # the rest is for the start, the plan and the review


def spend(
    sizes: list[QuantizeSettings], source: TracedModel, most_tokens: int | None
) -> dict[str, Any]:
    """The settings to fill in, the same for all sizes. most_tokens: all that the text has."""
    first, network, cluster = sizes[0], source.network, source.cluster
    precisions = planning.precisions_of(first, source)
    guess = precisions.guessed(first.target_bytes(network.weight_count), network)
    measured = machines.measure(first, cluster, source.is_local)
    plain = replace(first, preset="fast", num_samples=128, sequence_length=_length(first, source))
    work = planning.work_of(plain, source, guess, len(sizes))
    bits, tokens = guess.commonest.bits, most_tokens or _MOST_TOKENS

    def chosen() -> dict[str, Any]:
        # How the ranks share a job depends on its recipe, so the second choice follows the first.
        best = _best(first, _best(first, work, bits, measured, tokens), bits, measured, tokens)
        windows = {"num_samples": best.train, "sequence_length": best.length}
        return windows | {"batch_size": best.batch} | asdict(best.recipe)

    return cluster.lead(chosen)


def followed(
    settings: QuantizeSettings, recipe: Mapping[str, Any], report: Listener
) -> QuantizeSettings:
    """With the recipe in place of --time. Flags that were given hold."""
    if settings.time is None:
        return settings
    open_ = {
        n: v for n, v in recipe.items() if getattr(settings, n) == getattr(QuantizeSettings, n)
    }
    settled = replace(settings, time=None, **open_)
    words = (
        flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{flag(name)} {value}"
        for name, value in ((name, getattr(settled, name)) for name in recipe)
    )
    report(Info(f"Recipe for --time {settings.time}, which these flags repeat: {' '.join(words)}"))
    return settled


def _length(settings: QuantizeSettings, source: TracedModel) -> int:
    return window_length(source.folder, settings.sequence_length, DEFAULT_LENGTH)


def _best(
    settings: QuantizeSettings, work: Work, bits: int, measured: list[Machine], most_tokens: int
) -> Work:
    allowed = _SPENT * (settings.seconds or 0)
    pinned = settings.num_samples
    layout = sharing.choose(work, measured, settings).layout
    # Streams that do not fit in memory wait on disk.
    space = sum(
        m.memory + (m.spills_to.free_bytes or 2**39) // 2
        for m in map(measured.__getitem__, layout.ranks)
    )
    drawn = min(most_tokens // work.length, space * work.windows // memory.streams(work, 1))
    most = drawn - held_out_of(drawn) - 2
    counts = [pinned] if pinned else range(_LEAST_WINDOWS, max(most, _LEAST_WINDOWS) + 1)
    batch = settings.batch_size
    if batch == QuantizeSettings.batch_size:
        batch = max(batch, layout.leaders, 1024 // work.length)

    def seconds(one: Work) -> float:
        stages = layouts.seconds(one, measured, layout)
        once = stages.get("source", 0) + stages.get("survey", 0)
        writing = cost.sampling(one).seconds([measured[0].speed]) * settings.samples_the_model
        return once + writing + one.outputs * (sum(stages.values()) - once)

    @functools.cache
    def filled(stages: Stages) -> Work | None:
        """With as many windows as there is time for."""
        shaped = functools.partial(_shaped, settings, replace(work, batch=batch), stages)
        fitting = bisect.bisect_right(counts, allowed, key=lambda count: seconds(shaped(count)))
        return shaped(counts[fitting - 1]) if fitting else None

    def expected(stages: Stages) -> float:
        one = filled(stages)
        return (
            _expected(one, bits)
            if one and _has_room(one, measured[0], layout.leaders)
            else math.inf
        )

    chosen: Stages = tuple(options[0] for options in _OPTIONS)
    for place in [*range(len(_OPTIONS))] * 3:  # one stage at a time
        others = ((*chosen[:place], option, *chosen[place + 1 :]) for option in _OPTIONS[place])
        chosen = min(others, key=expected)
    if (best := filled(chosen)) is None:
        least = seconds(_shaped(settings, replace(work, batch=batch), chosen, counts[0])) / _SPENT
        raise UsageError(
            f"--time {settings.time} is too short: with these settings, calibration takes at least "
            f"{duration(least)}. Give --time {math.ceil(1.2 * least / 60)}m, or --preset nearest "
            "without --time."
        )
    return best


def _has_room(work: Work, lead: Machine, ranks: int) -> bool:
    distills = sharing.overhead(lead) + memory.spread_distilling(work, ranks) <= lead.memory
    return sharing.spare_on(lead, work) >= 0 and (distills or not work.recipe.distill_steps)


def _shaped(settings: QuantizeSettings, work: Work, stages: Stages, windows: int) -> Work:
    """Flags that were given hold."""
    sensitivity, admm, *epochs = stages
    tuning, distilling = (math.ceil(count * windows / work.batch) for count in epochs)
    recipe = replace(
        PRESETS["fast"],
        awq=settings.recipe.awq,
        sensitivity=bool(sensitivity),
        anneal_steps=int(admm),
        tesseraq_steps=tuning,
        distill_steps=distilling,
    )
    given = {name: v for name in asdict(Recipe()) if (v := getattr(settings, name)) is not None}
    return replace(
        work, recipe=replace(recipe, **given), train=windows, held_out=held_out_of(windows)
    )


def _expected(work: Work, bits: int) -> float:
    """KL, in no unit."""
    recipe, tokens = work.recipe, work.train * work.length
    sets = [one for block in work.blocks for one in block]
    # Of the widest input, or of an expert's, which sees only its share of the tokens.
    width = max(one.inputs * max(one.experts, 1) / max(one.uses, 1) for one in sets)

    finetuned = min(map(work.finetuning_steps, work.blocks))

    def left(gain: float, spent: float, half: float) -> float:
        return 1 - gain * spent / (spent + half)

    def stepped(steps: int) -> float:
        """Tokens, of which those that are seen again count for less."""
        seen = steps * work.batch * work.length
        return min(seen, math.sqrt(seen * tokens))

    return (
        (1 + math.sqrt(width / tokens))
        * (0.87 if recipe.sensitivity else 1)
        * left(0.18, recipe.anneal_steps, 11)
        * left(0.015, stepped(recipe.tesseraq_steps - finetuned), 8 * width)
        * left(0.2, stepped(finetuned), 60 * width)
        * left(0.2 if bits == 2 else 0.05, stepped(recipe.distill_steps), 40 * width)
    )
