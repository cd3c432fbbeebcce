"""`--time`: the pass gets as much text as it can take in a share of it, and training the rest."""

import bisect
import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distq.errors import UsageError
from distq.events import Info, Listener
from distq.plan import cost, layouts, machines, planning, sharing, text
from distq.plan.announcement import duration
from distq.plan.planning import Plan
from distq.settings import QuantizeSettings, flag
from distq.tracing.model import TracedModel

# Of the pass's time. The rest buys about a sweep of gradient steps, or makes up for a wrong plan.
_FOR_THE_TEXT = 1 / 2
_AT_MOST = 0.9  # of all the time, for the least pass that there can be
_LEAST_WINDOWS, _MOST_TEXT, _LEAST_TEXT = 8, 8, 1 / 4  # the last two, times the default
MARGIN = 1.2  # on a time that is advised, since the next run measures the machine again
_LEAST_STEPS = 16  # fewer would not be worth the checks around them


def spend(sizes: list[QuantizeSettings], source: TracedModel) -> dict[str, Any]:
    """The settings to fill in, the same for all sizes."""
    recipe, needed = affordable(sizes, source)
    if recipe or needed is None:  # the plan will say how much memory is lacking
        return recipe or {"num_samples": text.windows_for(sizes[0], source)}
    raise UsageError(
        f"--time {sizes[0].time} is too short: with these settings, calibration takes at least "
        f"{duration(needed)}. Give --time {math.ceil(MARGIN * needed / 60)}m, or --preset nearest "
        "without --time."
    )


def most_windows(settings: QuantizeSettings, source: TracedModel, bits: int) -> int:
    """From 6 bits up, more than the default gain next to nothing."""
    return text.windows_for(settings, source) * (_MOST_TEXT if bits < 6 else 1)


def affordable(
    sizes: list[QuantizeSettings], source: TracedModel, fewest: int | None = None
) -> tuple[dict[str, Any], float | None]:
    """The preset and the windows that fit the time. With `fewest` windows, no preset stands in.

    If none do, the least seconds that would, or None if memory is what lacks.
    """
    first, allowed = min(sizes, key=lambda one: one.bits), sizes[0].seconds or 0
    measured = machines.measure(first, source.cluster, source.is_local)
    target = first.target_bytes(source.network.weight_count)
    guess = planning.precisions_of(first, source).guessed(target, source.network)
    most = most_windows(first, source, guess.commonest.bits)
    counts = [first.num_samples] if first.num_samples else range(1, most + 1)

    def seconds(preset: str, count: int) -> float:
        asked = replace(first, preset=preset, num_samples=count)
        settings = text.with_steps(asked, source)
        fullest = text.with_steps(asked, source, by_the_clock=True)
        work, most = (planning.work_of(s, source, guess, len(sizes)) for s in (settings, fullest))
        if sharing.spare_on(measured[0], most) < 0:
            return math.inf
        stages = layouts.seconds(work, measured, sharing.choose(work, measured, settings).layout)
        once = stages.get("source", 0) + stages.get("survey", 0)
        writing = cost.sampling(work).seconds([measured[0].speed]) * first.samples_the_model
        return once + writing + len(sizes) * (sum(stages.values()) - once)

    def chosen() -> tuple[dict[str, Any], float | None]:
        least = fewest or math.ceil(_LEAST_TEXT * text.windows_for(first, source))
        share = first.share_of_the_pass
        # A preset, its least windows, and the shares of the time for those and for more.
        tries = [(first.preset, least, share, _FOR_THE_TEXT * share)]
        if fewest is None:
            fallback = "fast" if first.preset == QuantizeSettings.preset else first.preset
            tries.append((fallback, _LEAST_WINDOWS, _AT_MOST, _FOR_THE_TEXT * share))
        for preset, least, for_least, for_more in tries:
            cost_of, least = functools.partial(seconds, preset), counts[:least][-1]
            if (needed := cost_of(least) / for_least) <= allowed:
                fitting = counts[: bisect.bisect_right(counts, for_more * allowed, key=cost_of)]
                return {"preset": preset, "num_samples": max([least, *fitting[-1:]])}, None
        return {}, needed if math.isfinite(needed) else None

    return source.cluster.lead(chosen)


def followed(
    settings: QuantizeSettings, recipe: Mapping[str, Any], source: TracedModel, report: Listener
) -> QuantizeSettings:
    """With what `spend` chose. Flags that were given hold."""
    if settings.time is None:
        return settings
    open_ = {
        n: v for n, v in recipe.items() if getattr(settings, n) == getattr(QuantizeSettings, n)
    }
    settled = replace(settings, **open_)
    if "distill_steps" in recipe:  # up to version 2 of the journal, a recipe used all of the time
        return replace(settled, time=None)
    settled = text.with_steps(settled, source, by_the_clock=True)
    chosen = [*recipe, *["anneal_steps"] * (settled.anneal_steps != settings.anneal_steps)]
    flags = " ".join(f"{flag(name)} {getattr(settled, name)}" for name in chosen)
    report(Info(f"Of --time {settings.time}, training gets what is left by a pass with: {flags}"))
    return settled


def for_training(settings: QuantizeSettings, plan: Plan, spent: float) -> dict[str, Any] | None:
    """The seconds and the steps of the training that follows a pass, if there is to be any."""
    if (training := plan.forecast.training) is None:
        return None
    if settings.seconds is None:
        return {"seconds": None, "steps": settings.recipe.distill_steps}
    left = round((settings.seconds - spent) / plan.work.outputs)
    is_worthwhile = left > _LEAST_STEPS * training.step_seconds
    return {"seconds": left, "steps": settings.distill_steps} if is_worthwhile else None
