import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta

from distq.backend import device
from distq.cluster import Cluster
from distq.sources.locating import locate
from distq.tracing import pieces, window
from distq.tracing.backward import floats_of, pull_through
from distq.tracing.model import TracedModel
from distq.tracing.network import Splits
from distq.tracing.streams import Stream


def assert_alike_in_pieces(function, arrays, size):
    def results():
        mix = mx.random.normal(function(*arrays).shape, key=mx.random.key(0))
        gradients = mx.grad(lambda given: (function(*given) * mix).sum())(arrays)
        return [function(*arrays), *gradients]

    whole = results()
    with pieces.of_at_most(size):
        for found, expected in zip(results(), whole, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * float(mx.abs(expected).max()))


@pytest.mark.parametrize("heads_at_once", [1, 2, 3, 4])
@pytest.mark.parametrize("mask", ["causal", "window", "by head"])
def test_attention_by_heads(heads_at_once, mask):
    mx.random.seed(0)
    arrays = [mx.random.normal((1, heads, 20, 8)) for heads in (9, 3, 3)] + [mx.random.normal((9,))]
    masks = {"window": mx.tri(20, dtype=mx.bool_), "by head": mx.random.normal((1, 9, 20, 20))}

    def attend(q, k, v, sinks):
        options = {"scale": 0.3, "mask": masks.get(mask, mask), "sinks": sinks}
        return mx.fast.scaled_dot_product_attention(q, k, v, **options)

    assert_alike_in_pieces(attend, arrays, 4 * 20 * 20 * heads_at_once)


def test_a_recurrence_by_runs_of_tokens():
    mx.random.seed(0)
    arrays = [0.3 * mx.random.normal((1, 40, heads, 8)) for heads in (1, 1, 2)]
    arrays += [mx.random.uniform(shape=(1, 40, 2)) for _ in range(2)]
    state = mx.zeros((1, 2, 8, 8))
    assert_alike_in_pieces(lambda *a: gated_delta.gated_delta_ops(*a, state, None)[0], arrays, 0)


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_by_runs_of_rows(make_model, tied):
    model = TracedModel(locate(str(make_model(tie_word_embeddings=tied))), False, Cluster())
    stream = Stream.begin(model.network, model.read(None), np.arange(12)[None], Cluster())
    for index in range(2):
        stream = stream.advanced(model.network.load(model.read(index)))

    def results():
        logits = stream.logits((0,), slice(0, 12))
        return logits, pull_through(stream, {}, (0,), [logits[None]]).state[0]

    whole = results()
    model.network.splits = Splits(head_rows=100)
    stream.expanded_outer.update(
        {n: w * np.nan for n, w in stream.expanded_outer.items() if w.ndim > 1}
    )
    for found, expected in zip(results(), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * float(np.abs(expected).max()))


def test_a_backward_pass_gives_the_inputs_that_a_forward_pass_does(llama):
    model = TracedModel(locate(str(llama)), False, Cluster())
    stream = Stream.begin(model.network, model.read(None), np.arange(12)[None], Cluster())
    weights = model.network.load(model.read(0))
    seen = stream.trace(weights, 0)
    pulls, paths = floats_of(seen.result), list(seen.outputs)
    back = pull_through(stream, weights, (0,), pulls, of_outputs=paths, seen=seen)
    assert len(back.inputs) == 7
    for path, found in back.inputs.items():
        np.testing.assert_allclose(found, seen.inputs[path], atol=1e-5)


def test_measuring_a_window_leaves_nothing_resident_for_the_next_plan_to_count(make_model):
    network = TracedModel(locate(str(make_model())), False, Cluster()).network
    window.measure(network, 512, True)
    resident = device.resident_bytes()
    device.give_back_memory()
    assert resident - device.resident_bytes() < 2**20
