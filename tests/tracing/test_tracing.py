from itertools import chain

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.sweep.sources import save_source
from distq.backend import kernels
from distq.cluster import Cluster
from distq.errors import DistqError
from distq.methods.weights import Unpacked
from distq.settings import PRESETS, Precision
from distq.sources.locating import locate
from distq.tracing.experts import Experts, Sorting, run_experts
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget
from distq.tracing.streams import Stream
from distq.tracing.tables import thinned
from distq.tracing.wiring import Tracer
from tests import stock, tiny
from tests.methods.test_rounding import round_to_nearest

WINDOWS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (2, 24), dtype=np.int32)


def opened(folder, together=1):
    model = TracedModel(locate(str(folder)), False, Cluster())
    outer = model.read(None)
    return model, Stream.begin(model.network, outer, WINDOWS, Cluster(), Budget(0), together)


def tracer_of(stream):
    probe = Tracer.probe_of(stream.network, stream.outer, WINDOWS[0], Cluster())
    return Tracer(probe, PRESETS["awq"], Cluster())


def first_block(folder):
    model, stream = opened(folder)
    weights = model.network.expand(model.read(0))
    return stream, weights, tracer_of(stream).next_block(weights)[0]


@pytest.mark.parametrize("model_type", tiny.CONFIGS)
def test_block_by_block_equals_the_whole_model(make_model, model_type, monkeypatch):
    monkeypatch.setattr("distq.tracing.streams.LOGITS_AT_ONCE", 10 * tiny.VOCABULARY)
    model, stream = opened(make_model(model_type), together=2)
    assert stream.batches == [(0, 1)]
    for index in range(model.network.depth):
        stream = stream.advanced(model.read_block(index, Budget(0)).load())
    expected = stock.float32_model(make_model(model_type))(mx.array(WINDOWS))
    np.testing.assert_allclose(stream.logits((1,), slice(None)), expected[1], atol=2e-3)


# Each set's first linear: (what absorbs its scale, the norm's offset, writes the residual)
WIRING = {
    "llama": {
        "q_proj": ("input_layernorm", 0, False),
        "o_proj": ("v_proj", 0, True),
        "gate_proj": ("post_attention_layernorm", 0, False),
        "down_proj": ("up_proj", 0, True),
    },
    "gemma2": {
        "q_proj": ("input_layernorm", 1, False),
        "o_proj": ("v_proj", 0, False),
        "gate_proj": ("pre_feedforward_layernorm", 1, False),
        "down_proj": ("up_proj", 0, False),
    },
    "phi3": {
        "qkv_proj": ("input_layernorm", 0, False),
        "o_proj": ("qkv_proj", 0, True),
        "gate_up_proj": ("post_attention_layernorm", 0, False),
        "down_proj": ("gate_up_proj", 0, True),
    },
    "gpt_neox": {
        "query_key_value": ("input_layernorm", 0, False),
        "dense": ("query_key_value", 0, True),
        "dense_h_to_4h": ("post_attention_layernorm", 0, False),
        "dense_4h_to_h": (None, None, True),
    },
}


@pytest.mark.parametrize("model_type", WIRING)
def test_probing_finds_the_wiring(make_model, model_type):
    _, _, sets = first_block(make_model(model_type))
    found = {
        one.linears[0].split(".")[-1]: (
            one.fold and one.fold.producer.split(".")[-1],
            one.fold and one.fold.offset,
            one.writes_residual,
        )
        for one in sets
    }
    assert found == WIRING[model_type]


@pytest.mark.parametrize("model_type", ["llama", "gemma", "gpt2", "gpt_neox"])
def test_folding_leaves_the_output_unchanged_even_into_rounded_linears(make_model, model_type):
    stream, weights, sets = first_block(make_model(model_type))
    assert sum(one.fold is not None for one in sets) >= 3
    for one in (one for one in sets if one.fold):
        draft = Unpacked({}, dict(weights))
        if weights[f"{one.fold.producer}.weight"].ndim == 2:
            producer = draft.plain.pop(f"{one.fold.producer}.weight")
            draft.rounded[one.fold.producer] = round_to_nearest(
                producer, Precision(4, 32), mx.float32
            )
        expected = stream.trace(draft.expand(), 1).result[0]
        scales = mx.array(1.5 + np.sin(one.fold.channels), mx.float32)
        for path in one.linears:
            draft.plain[f"{path}.weight"] = weights[f"{path}.weight"] * scales
        found = stream.trace(one.fold.apply(draft, scales).expand(), 1).result[0]
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_part_without_its_weights_is_refused_not_guessed(llama):
    model, stream = opened(llama)
    with pytest.raises(DistqError, match="not finite"):
        tracer_of(stream).next_block(model.network.expand(model.read(1)))


def test_windows_of_unequal_length_never_see_their_padding(llama):
    model, whole = opened(llama)
    padded = np.where(np.arange(24) < [[24], [9]], WINDOWS, -1)
    short, weights = Stream.begin(model.network, whole.outer, padded, Cluster()), model.read(0)
    found, expected = (s.trace(model.network.load(weights), 1).result[0] for s in (short, whole))
    np.testing.assert_allclose(found, expected[:, :9], atol=1e-4)


def test_thinned_tables_serve_the_blocks_as_whole_ones_do(llama):
    model, whole = opened(llama)
    outer, weights = thinned(whole.outer, model.network, WINDOWS), model.network.load(model.read(0))
    assert sum(a.nbytes for a in outer.values()) < sum(a.nbytes for a in whole.outer.values()) / 8
    found, expected = (s.trace(weights, 1).result[0] for s in (whole.with_outer(outer), whole))
    assert mx.array_equal(found, expected)


@pytest.mark.parametrize("held", [True, False])
def test_tiles_of_experts_have_the_values_and_gradients_of_mlx_s_own_product(held):
    mx.random.seed(0)
    x, stack = mx.random.normal((2, 40, 1, 1, 16)), mx.random.normal((6, 24, 16))
    routes, mix = mx.random.randint(0, 5, (2, 40, 3)), mx.random.normal((2, 40, 3, 1, 24))
    experts = Experts(stack.shape, 2, lambda run, _: stack[run.start : run.stop], held)

    def ours(x, middle):
        sorting, tuned = Sorting.of(routes, 6), {range(2, 4): middle}.get
        found = run_experts(experts, tuned, sorting.rows(x, routes), sorting, None)
        return found.reshape(*routes.shape, 1, -1)

    def theirs(x, middle):
        whole = mx.concatenate([stack[:2], middle, stack[4:]])
        return mx.gather_mm(x, whole.swapaxes(1, 2), rhs_indices=routes)

    with kernels.differentiating():
        found, expected = (mx.vjp(f, [x, stack[2:4]], [mix]) for f in (ours, theirs))
    for one, other in zip(chain(*found), chain(*expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


@pytest.mark.parametrize("model_type", ["nanbeige", "iquestloopcoder", "afm7"])
def test_a_model_that_cannot_be_traced_is_refused_by_name(tmp_path, model_type):
    with pytest.raises(DistqError, match=rf"model type {model_type}\) one block at a time"):
        opened(save_source(tmp_path / "source", model_type))
