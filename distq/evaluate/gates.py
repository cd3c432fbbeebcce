"""The reasons, if any, for which a pipeline should stop at a checkpoint."""

import math

from distq.evaluate.behaviour import Behaviour
from distq.evaluate.quality import VERDICTS, Quality
from distq.generate.trial import Trial
from distq.settings import flag
from distq.settings.gates import GateSettings


def failures(settings: GateSettings, quality: Quality, compared: bool, trial: Trial) -> list[str]:
    """compared: with a source. Only the two limits depend on what the user asked."""
    found = []
    figures = {"The perplexity": quality.perplexity}
    if compared:
        figures |= {"The source's perplexity": quality.source_perplexity, "Mean KL": quality.kl}
    found += [f"{name} is not finite." for name, x in figures.items() if not math.isfinite(x)]

    kl, ratio, ruin = quality.kl, quality.perplexity_ratio, VERDICTS[-2][0]
    if settings.max_kl is not None and kl > settings.max_kl:
        found.append(f"Mean KL {kl:.6g} is above --max-kl {settings.max_kl:g}.")
    elif kl > ruin:
        found.append(f"Mean KL {kl:.6g} is above {ruin:g}, which always fails.")
    if (limit := settings.max_perplexity_ratio) is not None and ratio > limit:
        found.append(f"The perplexity ratio {ratio:.6g} is above --max-perplexity-ratio {limit:g}.")
    if trial.failure is not None:
        found.append(f"Generation failed. {trial.failure}")
    return found


def of_behaviour(settings: GateSettings, behaviour: Behaviour) -> list[str]:
    """A check that the source gives no ground for fails only if its own flag asked for it."""
    kls = [
        stretch.kl if math.isfinite(stretch.kl) else math.inf
        for stretch in behaviour.kl_by_position
    ]
    figures = {
        "min_same_tokens": (behaviour.same_tokens, "The mean run of tokens that answers share", ""),
        "min_tool_match": (
            behaviour.tools_same,
            "The share of tool calls that match",
            "the source calls no tool",
        ),
        "max_unended": (
            behaviour.unended,
            "The share of answers that run on",
            "the source ends no answer early",
        ),
        "max_looping": (
            behaviour.looping,
            "The share of answers that loop",
            "the source loops in every answer",
        ),
        "max_context_kl": (
            max(kls, default=math.nan),
            "KL in a stretch of the long context",
            "there is no text for it",
        ),
    }
    found = []
    for field, limit in settings.behaviour_limits.items():
        (value, what, why), is_least = figures[field], field.startswith("min")
        side = "below" if is_least else "above"
        if math.isnan(value) and getattr(settings, field) is not None:
            found.append(f"{flag(field)} cannot be judged: {why}. Drop it.")
        elif value < limit if is_least else value > limit:
            found.append(f"{what}, {value:.3g}, is {side} {flag(field)} {limit:g}.")
    return found
