import itertools

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.methods import clipping, descent, gptq, tesseraq
from distq.methods.cholesky import factorise
from distq.methods.weights import Unpacked
from distq.stages.sums_over_ranks import mean_gradients
from tests.methods.test_rounding import THREE_BITS, collect, problem, round_to_nearest


def nearest_draft(weight, dtype=mx.float32):
    return Unpacked({"w": round_to_nearest(weight, THREE_BITS, dtype)}, {})


def harden(rounding, variables, share):
    rounding, left = rounding.hardened(variables, share, Cluster().spread)
    return rounding, variables | {name: variables[name][kept] for name, kept in left.items()}


def test_tuning_starts_exactly_from_the_compensated_and_refitted_result():
    weight, x = problem(0)
    factors = factorise(collect(x).hessian)
    layout = clipping.search_range(weight, factors.importance, THREE_BITS)
    rounded = gptq.round_columns(weight, factors, layout)
    start = Unpacked({"w": gptq.revise(weight, factors.hessian, rounded, mx.float32)}, {})
    rounding, variables = tesseraq.SoftRounding.begin(start)
    expected = start.expand()["w.weight"]
    rounding, variables = harden(rounding, variables, 0.5)
    assert mx.array_equal(rounding.finish(variables).expand()["w.weight"], expected)


def test_the_soft_start_is_the_unrounded_weight_even_far_from_zero():
    weight = problem(0)[0] + 20.3  # forgetting the bias would give other fractions
    rounding, variables = tesseraq.SoftRounding.begin(nearest_draft(weight))
    np.testing.assert_allclose(rounding.expand(variables)["w.weight"], weight, atol=2e-3)


def test_variables_are_float32_for_a_bfloat16_model():
    _, variables = tesseraq.SoftRounding.begin(nearest_draft(problem(0)[0], mx.bfloat16))
    assert {variable.dtype for variable in variables.values()} == {mx.float32}


def test_variables_still_soft_are_rounded_not_truncated():
    rounding, variables = tesseraq.SoftRounding.begin(nearest_draft(problem(0)[0]))
    for lean, step in ((0.01, 1), (-0.01, 0)):
        variables["lean:w"] = mx.full(rounding.codes["w"].shape, lean)
        found = rounding.finish(variables).rounded["w"].codes.reshape(-1)
        assert mx.array_equal(found, rounding.codes["w"] + step)


def test_hardening_follows_the_schedule_and_leaves_only_the_doubtful_as_variables():
    start = nearest_draft(problem(0, rows=256, inputs=512, tokens=1)[0])
    rounding, variables = tesseraq.SoftRounding.begin(start)
    doubts = np.sort(np.abs(variables["lean:w"]))
    for share in tesseraq.SOFT_SHARES:
        rounding, variables = harden(rounding, variables, share)
        soft = variables["lean:w"]
        assert soft.size / doubts.size == pytest.approx(share, abs=0.015)
        np.testing.assert_array_equal(np.sort(np.abs(soft)), doubts[: soft.size])
    assert mx.array_equal(rounding.finish(variables).rounded["w"].codes, start.rounded["w"].codes)


def test_an_epoch_of_batches_holds_each_window_once():
    epoch = list(itertools.islice(descent.minibatches(13, 4, (1, 2)), 4))
    assert sorted(window for batch in epoch for window in batch) == list(range(13))


def test_gradients_are_those_of_the_mean_over_tokens():
    weight, x = problem(0)
    windows = [x[:10], x[10:300], x[300:]]  # unequal, so a mean of means would differ

    def loss(weights, batch):
        return mx.square(windows[batch[0]] @ weights["w"].T).sum(), len(windows[batch[0]])

    found = mean_gradients(loss, iter([[(0,), (1,), (2,)]]), Cluster())(
        lambda v: {"w": 2 * v["v"]}, {"v": weight}
    )
    expected = mx.grad(lambda v: mx.square(x @ (2 * v).T).sum() / len(x))(weight)
    np.testing.assert_allclose(found["v"], expected, atol=3e-4 * float(mx.abs(expected).max()))


def test_adam_moves_each_kind_at_its_rate_whenever_its_first_gradient_comes():
    adam, rates = descent.Adam(), {"a": 0.1, "b": 0.5}
    variables = {"a:x": mx.zeros(2), "b:x": mx.zeros(2)}
    variables = adam.stepped(variables, {"a:x": mx.array([1e-9, -30])}, rates)
    np.testing.assert_allclose([*variables.values()], [[-0.1, 0.1], [0, 0]], rtol=1e-4)
    assert mx.all(adam.stepped(variables, {"b:x": mx.ones(2)}, rates)["b:x"] < -0.3)


def test_adam_stays_finite_where_denormals_are_flushed_as_on_metal():
    adam, variables = descent.Adam(), {"a:x": mx.ones(3)}
    for _ in range(2000):
        variables = adam.stepped(variables, {"a:x": mx.array([0, 1e-25, 1])}, {"a": 1e-4})
        adam.state["a:x"] = {k: a * (mx.abs(a) > 1.2e-38) for k, a in adam.state["a:x"].items()}
    np.testing.assert_allclose(variables["a:x"], [1, 1, 0.8], atol=1e-3)


def test_the_gradient_by_hand_is_that_of_the_plain_formula():
    weight, _ = problem(0)
    rounding, variables = tesseraq.SoftRounding.begin(nearest_draft(weight))
    rounding, variables = harden(rounding, variables, 0.3)

    def plainly(variables):
        lean = variables["lean:w"]
        up = mx.clip(1.2 * mx.sigmoid(lean) - 0.1, 0, 1)
        codes = rounding.codes["w"].astype(mx.float32).at[rounding.places["w"]].add(up)
        layout = descent.moved(rounding.start, variables).rounded["w"].grid
        return {"w.weight": layout.expand(codes.reshape(weight.shape))}

    found, expected = (
        mx.grad(lambda v, f=f: mx.sin(f(v)["w.weight"]).sum())(variables)
        for f in (rounding.expand, plainly)
    )
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
