"""The reasons, if any, for which a pipeline should stop at a checkpoint."""

import math

from distq.evaluate.quality import VERDICTS, Quality
from distq.generate.trial import Trial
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
