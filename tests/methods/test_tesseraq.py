import itertools

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.methods import compensation, descent, grid, tesseraq
from distq.methods.weights import Unpacked
from tests.methods.test_rounding import THREE_BITS, collect, factorised, problem, round_to_nearest


def nearest_draft(weight, dtype=mx.float32):
    return Unpacked({"w": round_to_nearest(weight, THREE_BITS, dtype)}, {})


def test_tuning_starts_exactly_from_the_compensated_and_refitted_result():
    weight, x = problem(0)
    factors = factorised(collect(x).gram)
    layout = grid.search_range(weight, factors.importance, THREE_BITS)
    rounded = compensation.round_with_compensation(weight, factors, layout)
    start = Unpacked({"w": compensation.revise(weight, factors.gram, rounded, mx.float32)}, {})
    rounding, expected = tesseraq.Rounding.begin(start), start.expand()["w.weight"]
    rounding.harden(0.5, descent.Adam(), Cluster())
    assert mx.array_equal(rounding.finish().expand()["w.weight"], expected)


def test_the_soft_start_is_the_unrounded_weight_even_far_from_zero():
    weight = problem(0)[0] + 20.3  # forgetting the bias would give other fractions
    rounding = tesseraq.Rounding.begin(nearest_draft(weight))
    np.testing.assert_allclose(rounding.expand(rounding.variables)["w.weight"], weight, atol=2e-3)


def test_variables_are_float32_for_a_bfloat16_model():
    rounding = tesseraq.Rounding.begin(nearest_draft(problem(0)[0], mx.bfloat16))
    assert {variable.dtype for variable in rounding.variables.values()} == {mx.float32}


def test_variables_still_soft_are_rounded_not_truncated():
    rounding = tesseraq.Rounding.begin(nearest_draft(problem(0)[0]))
    for lean, step in ((0.01, 1), (-0.01, 0)):
        rounding.variables["lean:w"] = mx.full(rounding.codes["w"].shape, lean)
        found = rounding.finish().rounded["w"].codes.reshape(-1)
        assert mx.array_equal(found, rounding.codes["w"] + step)


def test_hardening_follows_the_schedule_and_leaves_only_the_doubtful_as_variables():
    start = nearest_draft(problem(0, rows=256, inputs=512, tokens=1)[0])
    rounding = tesseraq.Rounding.begin(start)
    doubts = np.sort(np.abs(rounding.variables["lean:w"]))
    for share in tesseraq.SOFT_SHARES:
        rounding.harden(share, descent.Adam(), Cluster())
        soft = rounding.variables["lean:w"]
        assert soft.size / doubts.size == pytest.approx(share, abs=0.015)
        np.testing.assert_array_equal(np.sort(np.abs(soft)), doubts[: soft.size])
    assert mx.array_equal(rounding.finish().rounded["w"].codes, start.rounded["w"].codes)


def test_an_epoch_of_batches_holds_each_window_once():
    epoch = list(itertools.islice(descent.batches(13, 4, (1, 2)), 4))
    assert sorted(window for batch in epoch for window in batch) == list(range(13))


def test_gradients_are_those_of_the_mean_over_tokens():
    weight, x = problem(0)
    windows = [x[:10], x[10:300], x[300:]]  # unequal, so a mean of means would differ

    def loss(weights, bundle):
        return mx.square(windows[bundle[0]] @ weights["w"].T).sum(), len(windows[bundle[0]])

    found = descent.mean_gradients(
        loss, lambda v: {"w": 2 * v["v"]}, {"v": weight}, range(3), Cluster()
    )
    expected = mx.grad(lambda v: mx.square(x @ (2 * v).T).sum() / len(x))(weight)
    np.testing.assert_allclose(found["v"], expected, atol=3e-4 * float(mx.abs(expected).max()))


def test_adam_matches_mlx():
    from mlx.optimizers import Adam

    ours, theirs = descent.Adam(), Adam(0.1, (0.9, 0.99), bias_correction=True)
    mine = reference = {"kind:x": mx.array([1.0, -2.0, 3.0])}
    for _ in range(5):
        mine = ours.step(mine, {"kind:x": mx.sin(mine["kind:x"])}, {"kind": 0.1})
        reference = theirs.apply_gradients({"kind:x": mx.sin(reference["kind:x"])}, reference)
    np.testing.assert_allclose(mine["kind:x"], reference["kind:x"], rtol=1e-4)


def test_the_gradient_by_hand_is_that_of_the_plain_formula():
    weight, _ = problem(0)
    rounding = tesseraq.Rounding.begin(nearest_draft(weight))
    rounding.harden(0.3, descent.Adam(), Cluster())

    def plainly(variables):
        lean = variables["lean:w"]
        up = mx.clip(1.2 * mx.sigmoid(lean) - 0.1, 0, 1)
        codes = rounding.codes["w"].astype(mx.float32).at[rounding.places["w"]].add(up)
        layout = descent.moved(rounding.start, variables).rounded["w"].grid
        return {"w.weight": layout.expand(codes.reshape(weight.shape))}

    found, expected = (
        mx.grad(lambda v, f=f: mx.sin(f(v)["w.weight"]).sum())(rounding.variables)
        for f in (rounding.expand, plainly)
    )
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
