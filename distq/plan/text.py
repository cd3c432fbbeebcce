"""How much text a job gets by default, which follows the model and not the stages."""

from dataclasses import replace

from distq.calibration.corpus import window_length
from distq.settings import QuantizeSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.tracing.model import TracedModel
from distq.tracing.network import Network

# In `benchmarks/text_curve.py`, four times as many take only 2% more off a wide layer's error.
TOKENS_AN_INPUT = 8
_LEAST_TOKENS, _MOST_TOKENS = 2**16, 2**19
# Over the text, of a block's gradient steps. With 4/3, block fine-tuning gets all of it once.
_PASSES, _MOST_PASSES = {"balanced": 1 / 8, "best": 4 / 3}, 2
_MOST_ANNEAL_STEPS = 96  # which leave 3% less error than 24


def tokens_for(network: Network) -> int:
    """Enough for the layer that has most inputs for each token that reaches it."""
    needs = [0.0]
    for path, (_, uses) in network.dataflow.reads.items():
        *experts, rows, inputs = network.layers[path].shape
        # An expert's first layers lean on the Hessian of all tokens, and so need no more.
        writes = experts and rows > inputs
        needs.append(inputs * (experts[0] / max(uses, 1) if writes else 1))
    return int(min(max(TOKENS_AN_INPUT * max(needs), _LEAST_TOKENS), _MOST_TOKENS))


def windows_for(settings: QuantizeSettings, source: TracedModel) -> int:
    """How many a job gets by default."""
    length = window_length(source.folder, settings.sequence_length, DEFAULT_LENGTH)
    return -(-tokens_for(source.network) // length)


def resolved(settings: QuantizeSettings, source: TracedModel) -> QuantizeSettings:
    """The settings with their windows and gradient steps, unless --time is to choose those."""
    if settings.time is not None:
        return settings
    windows = settings.num_samples or windows_for(settings, source)
    return with_steps(replace(settings, num_samples=windows), source)


def with_steps(
    settings: QuantizeSettings, source: TracedModel, by_the_clock: bool = False
) -> QuantizeSettings:
    """With the steps that suit its windows, or the most gradient steps that the clock may allow."""
    if settings.time is not None:
        settings = _with_annealing(settings, source)
    if not chooses_steps(settings):
        return settings
    passes = _MOST_PASSES if by_the_clock else _PASSES[settings.preset]
    steps = round(passes * (settings.num_samples or 0) / settings.batch_size)
    return replace(settings, tesseraq_steps=max(settings.recipe.tesseraq_steps, steps))


def _with_annealing(settings: QuantizeSettings, source: TracedModel) -> QuantizeSettings:
    """ADMM's steps grow with the text, so that it keeps its share of the pass."""
    usual = settings.recipe.anneal_steps
    grown = usual * (settings.num_samples or 0) // windows_for(settings, source)
    if settings.anneal_steps is not None or grown <= usual:
        return settings
    return replace(settings, anneal_steps=min(grown, _MOST_ANNEAL_STEPS))


def chooses_steps(settings: QuantizeSettings) -> bool:
    """Whether neither a flag nor the preset fixes the number of a block's gradient steps."""
    is_open = settings.tesseraq_steps is None and settings.preset in _PASSES
    return is_open and settings.recipe.tesseraq_steps > 0
