"""How much text a job gets by default, which follows the model and not the stages."""

from dataclasses import replace

from distq.calibration.corpus import window_length
from distq.settings import QuantizeSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.tracing.model import TracedModel
from distq.tracing.network import Network

# From `benchmarks/text_curve.py`, on SmolLM2-1.7B.
TOKENS_AN_INPUT = 16
_LEAST_TOKENS, _MOST_TOKENS = 2**16, 2**19
# Over the text, of a block's gradient steps. With 4/3, block fine-tuning gets all of it once.
_PASSES = {"balanced": 1 / 8, "best": 4 / 3}


def tokens_for(network: Network) -> int:
    """Enough for the layer that has most inputs for each token that reaches it."""
    needs = [0.0]
    for path, (_, uses) in network.dataflow.reads.items():
        *experts, rows, inputs = network.layers[path].shape
        # An expert's first layers lean on the Hessian of all tokens, and so need no more.
        writes = experts and rows > inputs
        needs.append(inputs * (experts[0] / max(uses, 1) if writes else 1))
    return int(min(max(TOKENS_AN_INPUT * max(needs), _LEAST_TOKENS), _MOST_TOKENS))


def resolved(settings: QuantizeSettings, source: TracedModel) -> QuantizeSettings:
    """The settings with their windows, and with the gradient steps that suit so many."""
    if settings.time is not None:
        return settings
    length = window_length(source.folder, settings.sequence_length, DEFAULT_LENGTH)
    windows = settings.num_samples or -(-tokens_for(source.network) // length)
    steps, passes = settings.recipe.tesseraq_steps, _PASSES.get(settings.preset, 0)
    if settings.tesseraq_steps is None and steps:
        steps = max(steps, round(passes * windows / settings.batch_size))
        settings = replace(settings, tesseraq_steps=steps)
    return replace(settings, num_samples=windows)
