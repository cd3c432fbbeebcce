import json

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.methods import expert_hessians
from distq.methods.cholesky import factorise
from distq.stages import sums_over_ranks
from distq.tracing.call import Steer
from distq.tracing.mixtures import gates_of
from tests.tracing.test_tracing import first_block


def test_gates_and_places_are_found_by_probing(make_model):
    stream, weights, sets = first_block(make_model("mixtral"))
    first, last = (one.place for one in sets if one.routed)
    assert (first.first, first.last, last.first, last.last) == (True, False, False, True)
    assert [one.linears[0].split(".")[-1] for one in sets if one.writes_residual] == ["o_proj"]

    trace = stream.trace(weights, 0)
    mixed = trace.mixtures[last.mixture]
    logits = trace.outputs["model.layers.0.block_sparse_moe.gate"]
    gates = gates_of(last.mixture, mixed, lambda steer: stream.trace(weights, 0, steer), Steer())
    np.testing.assert_allclose(
        gates, mx.softmax(mx.take_along_axis(logits, mixed.choices, -1), -1)[0], atol=1e-5
    )


def routed_problem(seed, truth):
    """Each token goes to both of two experts, and the block misses what `truth` would give."""
    random = np.random.default_rng(seed)
    x, gates = random.normal(size=(2000, 2, 8)), random.dirichlet([1, 1], 2000)
    misses = np.einsum("te,tei,eoi->to", gates, x, truth) + 0.1 * random.normal(size=(2000, 4))
    slots = np.argsort(np.tile([0, 1], 2000), kind="stable")
    gating = expert_hessians.Gating(
        mx.array(slots), mx.array(gates), mx.ones((2000, 1)), mx.array(misses)
    )
    return expert_hessians.Routed(mx.array(x.reshape(-1, 8)[slots]), [0, 2000, 4000], gating)


@pytest.mark.parametrize("signal", [1, 0])
def test_the_last_layer_makes_up_for_what_it_can_predict(signal):
    truth = signal * np.random.default_rng(0).normal(size=(2, 4, 8))
    hessian, pull = expert_hessians.from_sums(
        expert_hessians.products(routed_problem(1, truth), range(2)), 2, 8, None
    )
    step = factorise(hessian).solve(pull).swapaxes(1, 2)
    share = expert_hessians.best_share(
        step, range(2), 2, [routed_problem(2, truth)], Cluster().all_sum
    )
    np.testing.assert_allclose(share * step, truth, atol=0.3 if signal else 0.004)


def test_an_expert_without_tokens_takes_its_layers_statistics():
    x = mx.random.normal((500, 8), key=mx.random.key(0))
    pooled = expert_hessians.Pooled(mx.eye(8) + 0.5, 10_000)
    hessian, _ = expert_hessians.from_sums(
        expert_hessians.products(expert_hessians.Routed(x, [0, 0, 500]), range(2)), 2, 8, pooled
    )
    np.testing.assert_allclose(hessian[0] / hessian[0, 0, 1], pooled.hessian / 0.5, atol=1e-3)
    assert mx.abs(hessian[1, 0, 1] / hessian[1, 0, 0]) < 0.15


def test_a_direction_that_all_channels_share_does_not_raise_an_experts_damping():
    x = mx.random.normal((4000, 64), key=mx.random.key(0))
    huge = 3 * mx.random.normal((4000, 1), key=mx.random.key(1))

    def least_eigenvalues(x):
        gating = expert_hessians.Gating(
            mx.arange(4000), mx.ones((4000, 1)), mx.ones((4000, 1)), None
        )
        sums = expert_hessians.products(expert_hessians.Routed(x, [0, 4, 4000], gating), range(2))
        return np.linalg.eigvalsh(np.array(expert_hessians.from_sums(sums, 2, 64, None)[0]))[:, 0]

    (rare, common), (_, common_beside_huge) = least_eigenvalues(x), least_eigenvalues(x + huge)
    assert common_beside_huge < 1.2 * common
    assert rare > 50  # four tokens say next to nothing


def test_the_first_token_counts_many_times_in_all_statistics_of_a_block(
    quantize, make_model, monkeypatch
):
    seen, products, collect = [], expert_hessians.products, sums_over_ranks.statistics

    def in_an_expert(batch, experts):
        seen.append(batch.gating.weights)
        return products(batch, experts)

    def in_a_layer(observations, *arguments):
        observations = list(observations)
        seen.extend(one.weights * one.repeats for one in observations)
        return collect(observations, *arguments)

    monkeypatch.setattr(expert_hessians, "products", in_an_expert)
    monkeypatch.setattr(sums_over_ranks, "statistics", in_a_layer)
    quantize(make_model("mixtral", tie_word_embeddings=True), "--embed-bits", 8)
    by_place = [np.array(weights).reshape(-1, 48).mean(0) for weights in seen]
    assert by_place and all(places[0] > 8 * np.median(places) for places in by_place)


def test_asymmetric_calibration_helps_experts_and_routing_is_reported(
    quantize, distq, make_model, text_file, monkeypatch
):
    source, flags = make_model("mixtral", intermediate_size=64), ["--bits", 3, "--num-samples", 24]
    corrected, report = quantize(source, *flags)
    monkeypatch.setattr("distq.methods.expert_hessians.best_share", lambda *_: 0)
    monkeypatch.setattr("distq.methods.asymmetric.input_map", lambda s, _: 0 * s.hessian)
    _, plain = quantize(source, *flags, name="plain")
    assert (
        report["blocks"][0]["losses"]["calibrated"]
        < 0.99 * plain["blocks"][0]["losses"]["calibrated"]
    )
    assert all(0.7 < block["routing"] < 1 for block in report["blocks"])
    flags = ["--data", text_file, "--num-samples", 2, "--max-tokens", 0, "--json"]
    parts = json.loads(distq("verify", corrected, *flags)[1])["parts"]
    assert [part["routing"] is not None and 0.7 < part["routing"] < 1 for part in parts] == [
        0,
        1,
        1,
        0,
    ]
