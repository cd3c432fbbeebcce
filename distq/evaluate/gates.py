"""The reasons, if any, for which a pipeline should stop at a checkpoint."""

import math

from distq.evaluate.behaviour import Behaviour
from distq.evaluate.quality import VERDICTS
from distq.evaluate.report import Findings
from distq.generate.trial import Trial
from distq.settings import flag
from distq.settings.gates import GateSettings


def failures(settings: GateSettings, findings: Findings, trial: Trial) -> list[str]:
    """Why a checkpoint fails. Two limits come from the user, and the others always hold."""
    found, quality = [], findings.quality
    figures = {"The perplexity": quality.perplexity}
    if findings.source is not None:
        figures |= {"The source's perplexity": quality.source_perplexity, "Mean KL": quality.kl}
    found += [f"{name} is not finite." for name, x in figures.items() if not math.isfinite(x)]

    if findings.dtype == "float16" and not math.isfinite(quality.perplexity):
        found.append("float16 overflows at 65,504. Quantize again with --dtype bfloat16.")
    kl, ratio, ruin = quality.kl, quality.perplexity_ratio, VERDICTS[-2][0]
    if settings.max_kl is not None and kl > settings.max_kl:
        found.append(f"Mean KL {kl:.6g} is above --max-kl {settings.max_kl:g}.")
    elif kl > ruin:
        found.append(f"Mean KL {kl:.6g} is above {ruin:g}, which always fails.")
    elif worst := [kind for kind, own in quality.kl_by_text.items() if own > ruin]:
        found.append(f"Mean KL on {worst[0]} is above {ruin:g}, which always fails.")
    if (limit := settings.max_perplexity_ratio) is not None and ratio > limit:
        found.append(f"The perplexity ratio {ratio:.6g} is above --max-perplexity-ratio {limit:g}.")
    if trial.failure is not None:
        found.append(f"Generation failed. {trial.failure}")
    return found


def of_behaviour(settings: GateSettings, behaviour: Behaviour) -> list[str]:
    """Failed checks. One that the source gives no ground for fails only if its flag was given.

    The long context always applies, so it fails if it was not measured.
    """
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
            "no text could be drawn for the long context",
        ),
    }
    found = []
    for field, limit in settings.behaviour_limits.items():
        (value, what, why), is_least = figures[field], field.startswith("min")
        side = "below" if is_least else "above"
        if math.isnan(value) and field == "max_context_kl":
            found.append(f"{flag(field)} cannot be judged: {why}. Check the network and memory.")
        elif math.isnan(value) and getattr(settings, field) is not None:
            found.append(f"{flag(field)} cannot be judged: {why}. Drop it.")
        elif value < limit if is_least else value > limit:
            found.append(f"{what}, {value:.3g}, is {side} {flag(field)} {limit:g}.")
    return found
