import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.methods import admm, asymmetric, awq, cholesky, clipping, expert_hessians, gptq, grid
from distq.methods.cholesky import factorise
from distq.methods.hessians import Observation, Statistics, products
from distq.methods.rounding import Linear, Rounder
from distq.methods.weights import Unpacked
from distq.settings import BITS, PRESETS, Precision
from distq.stages import rows as dealing
from distq.stages.sums_over_ranks import statistics
from distq.tracing.folds import Fold

THREE_BITS = Precision(3, 32)


def problem(seed, rows=24, inputs=96, tokens=600):
    """A weight, and inputs that are correlated and have outlier channels."""
    random = np.random.default_rng(seed)
    mixing = np.eye(inputs) + 0.3 * random.normal(size=(inputs, inputs))
    x = random.normal(size=(tokens, inputs)) @ mixing * np.exp(random.normal(size=inputs))
    return mx.array(random.normal(size=(rows, inputs)), mx.float32), mx.array(x, mx.float32)


def observed(x, wanted=None, of_outputs=False, pieces=3):
    wanted = x if wanted is None else wanted
    return [
        Observation(x[i::pieces], wanted[i::pieces], mx.ones((len(x[i::pieces]), 1)), of_outputs)
        for i in range(pieces)
    ]


def collect(x, *rest):
    return statistics(observed(x, *rest), x.shape[1], Cluster())


def rounded_by(linear, train, admm_steps=0, dtype=mx.bfloat16):
    rounder = Rounder(dataclasses.replace(PRESETS["fast"], anneal_steps=admm_steps), dtype)
    return rounder.calibrated({0: linear}, factorise(train.hessian))[0]


def awq_scales(weight, importance, margin=0, powers_of_two=False):
    def grid_for(scaled, _, precision):
        return clipping.full_range(scaled, precision)

    searched = [(weight, THREE_BITS)], importance, mx.arange(96), grid_for
    return awq.search_scales(*searched, margin, Cluster().spread, powers_of_two)


@pytest.fixture(autouse=True)
def several_panels(monkeypatch, fused):
    monkeypatch.setattr(cholesky, "widest_panel", lambda _: 40)
    monkeypatch.setattr(gptq, "_TILE", 16)


def round_to_nearest(weight, precision, dtype):
    layout = clipping.full_range(weight, precision).through(dtype)
    return grid.round_positions(layout, layout.positions(weight))


def output_error(candidate, weight, x):
    return float(mx.square(x @ (candidate - weight).T).mean())


@pytest.mark.parametrize("of_outputs", [False, True])
def test_statistics_and_the_step_that_they_give_equal_the_plain_products(of_outputs):
    weight, x = problem(0, inputs=928, tokens=100)  # wide enough for several tiles
    source = x + mx.random.normal(x.shape, key=mx.random.key(0))
    found = collect(x, source @ weight.T if of_outputs else source, of_outputs)
    w, x, source, damping = (np.array(a, np.float64) for a in (weight, x, source, found.damping))
    weighted = x / np.sqrt(np.square(x).mean(1, keepdims=True)) if of_outputs else x
    hessian = x.T @ weighted / len(x) + np.diag(damping)
    cross = (source @ w.T if of_outputs else source - x).T @ weighted / len(x)
    np.testing.assert_allclose(found.hessian, hessian, rtol=1e-5, atol=1e-5 * hessian.std())
    ours = found.output_cross if of_outputs else found.input_drift
    np.testing.assert_allclose(ours, cross, rtol=1e-5, atol=1e-5 * cross.std())

    # D alone is a small difference of terms that grow with the damping, so float32 blurs it.
    # The step divides by that damping again, and is as exact as the weight itself.
    step = np.linalg.solve(hessian, weighted.T @ (source - x) @ w.T / len(x)).T
    ours = asymmetric.whole_step(weight, slice(0, 24), found, factorise(found.hessian))
    np.testing.assert_allclose(ours, step, rtol=0, atol=2e-6 * np.abs(w).max())
    assert np.abs(step).max() > 1e-2


def test_a_great_direction_in_every_channel_adds_little_damping():
    random = np.random.default_rng(0)
    x = mx.array(random.normal(size=(2000, 256)) + 10 * random.normal(size=(2000, 1)), mx.float32)
    assert 0.8 < cholesky.bulk_diagonal(x.T @ x / len(x)).mean() < 1.5  # of 101 in all


def test_damping_falls_with_more_text_but_only_to_a_floor():
    _, x = problem(0, inputs=32, tokens=128)
    few, many, most = (collect(mx.tile(x, (copies, 1))).damping.sum() for copies in (1, 8, 64))
    assert few > 4 * many
    assert most.item() == pytest.approx(many.item(), rel=1e-2)


def test_tokens_without_weight_add_nothing_to_the_sums():
    _, x = problem(0)
    counts = (mx.arange(len(x)) < 100)[:, None].astype(mx.float32)
    found = statistics([Observation(x, x, counts)], x.shape[1], Cluster())
    hessian = found.hessian - mx.diag(found.damping)
    np.testing.assert_allclose(hessian * len(x), x[:100].T @ x[:100], rtol=1e-3, atol=1e-1)


def test_a_token_that_repeats_adds_to_the_sums_what_its_copies_would():
    _, x = problem(0)
    x = x * (1 + 99 * (mx.arange(len(x)) == 0))[:, None]  # a huge one, whose weight is tempered
    ones, copies = mx.ones((len(x), 1)), mx.concatenate([mx.tile(x[:1], (31, 1)), x])
    repeats = mx.concatenate([32 * ones[:1], ones[1:]])
    ours = products(Observation(x, x, ones, True, repeats))
    theirs = products(Observation(copies, copies, mx.ones((len(copies), 1)), True))
    for name in "hessian0", "output_cross":
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=1)


@pytest.mark.parametrize("bits", BITS)
def test_clipping_never_loses_to_the_full_range(bits):
    weight, x = problem(bits)
    importance, precision = mx.square(x).mean(0), Precision(bits, 32)
    full = clipping.group_errors(weight, importance, clipping.full_range(weight, precision))
    found = clipping.group_errors(
        weight, importance, clipping.search_range(weight, importance, precision)
    )
    assert mx.all(found <= full)
    assert found.sum() < 0.95 * full.sum()


@pytest.mark.parametrize("preset", ["nearest", "fast"])
def test_a_constant_group_is_stored_exactly(preset):
    weight = mx.concatenate([mx.zeros((2, 32)), mx.full((2, 32), -0.75)])
    rounder = Rounder(PRESETS[preset], mx.float16)
    assert mx.array_equal(rounder.nearest(Linear(weight, THREE_BITS)).expand(), weight)


@pytest.mark.parametrize("bits", BITS)
def test_nearest_is_the_baseline_that_mlx_gives(bits):
    weight, _ = problem(bits)
    rounder = Rounder(PRESETS["nearest"], mx.float32)
    stock = mx.dequantize(*mx.quantize(weight, 32, bits), 32, bits)
    np.testing.assert_allclose(
        rounder.nearest(Linear(weight, Precision(bits, 32))).expand(), stock, atol=1e-5
    )


def test_awq_can_choose_the_identity():
    assert mx.all(awq_scales(problem(0)[0], mx.ones(96), margin=0.1) == 1)


def test_awq_lowers_the_output_error():
    weight, x = problem(0)
    scales = awq_scales(weight, mx.square(x).mean(0))
    plain = round_to_nearest(weight, THREE_BITS, mx.float32).expand()
    scaled = round_to_nearest(weight * scales, THREE_BITS, mx.float32).expand() / scales
    assert output_error(scaled, weight, x) < 0.8 * output_error(plain, weight, x)


@pytest.mark.parametrize("step", [1, 4, 16])
def test_gptq_matches_the_slow_textbook_form(step, monkeypatch):
    monkeypatch.setattr(gptq, "columns_in_a_step", lambda _: step)
    weight, x = problem(step)
    hessian = collect(x).hessian
    layout = clipping.full_range(weight, THREE_BITS)
    found = gptq.round_columns(weight, factorise(hessian), layout)

    w, inverse = np.array(weight, np.float64), np.linalg.inv(np.array(hessian, np.float64))
    scales, biases = (np.repeat(np.array(a)[..., 0], 32, 1) for a in (layout.scales, layout.biases))
    codes = np.zeros_like(w)
    for j in np.argsort(-np.diag(hessian)).reshape(-1, step):
        codes[:, j] = np.clip(np.round((w[:, j] - biases[:, j]) / scales[:, j]), 0, 7)
        miss = w[:, j] - (codes[:, j] * scales[:, j] + biases[:, j])
        spread = np.linalg.solve(inverse[np.ix_(j, j)], inverse[j])
        w -= miss @ spread
        inverse -= inverse[:, j] @ spread
    assert (np.array(found.codes) == codes).mean() > 0.99  # a near tie may fall either way


def test_revising_settles_on_the_least_squares_grid_for_its_codes():
    weight, x = problem(0)
    start = round_to_nearest(weight, THREE_BITS, mx.float32)
    found = start
    for _ in range(40):
        found = gptq.revise(weight, x.T @ x, found, mx.float32)
    member = np.repeat(np.eye(3), 32, 0)
    for row in range(3):
        basis = np.hstack([member * np.array(found.codes[row])[:, None], member])
        best = np.linalg.lstsq(np.array(x) @ basis, np.array(x @ weight[row]))[0]
        np.testing.assert_allclose(found.expand()[row], basis @ best, atol=2e-3)


@pytest.mark.parametrize("step", [1, 16])
def test_revising_lowers_every_row_s_error(step, monkeypatch):
    monkeypatch.setattr(gptq, "columns_in_a_step", lambda _: step)
    weight, x = problem(0)
    start = round_to_nearest(weight, THREE_BITS, mx.float32)
    found = gptq.revise(weight, x.T @ x, start, mx.float32)
    before, after = (mx.square(x @ (r.expand() - weight).T).sum(0) for r in (start, found))
    assert mx.all(after < before)


def test_panels_solve_as_numpy_does():
    weight, x = problem(0)
    hessian = collect(x).hessian
    expected = np.linalg.solve(np.array(hessian, np.float64), np.array(weight).T).T
    np.testing.assert_allclose(
        factorise(hessian).solve(weight.T).T, expected, atol=1e-4 * expected.std()
    )


def test_an_indefinite_matrix_is_damped_until_it_factorises():
    found = factorise(mx.array([[1.0, 1.2], [1.2, 1.0]]))
    np.testing.assert_allclose(found.lower @ found.lower.T, found.hessian, rtol=1e-4)
    with pytest.raises(FloatingPointError):
        factorise(mx.full((2, 2), float("nan")))


@pytest.mark.parametrize("widest_band", [128, 2048])
def test_admm_beats_gptq(monkeypatch, widest_band):
    monkeypatch.setattr(admm, "WIDEST_BAND", widest_band)
    weight, x = problem(0, rows=96, inputs=256, tokens=4000)
    pulls = problem(1)[1]
    output_fisher = pulls.T @ pulls
    output_fisher += mx.diag(cholesky.damping(mx.diag(output_fisher), 2000))
    linear = Linear(weight, THREE_BITS, output_fisher[None])

    def error(steps):
        miss = rounded_by(linear, collect(x), steps, mx.float32).expand() - weight
        return ((output_fisher @ miss) * (miss @ collect(x).hessian)).sum()

    assert error(24) < error(12) < 0.95 * error(0)


@pytest.mark.parametrize("steps", [24, 96])
@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize("correlation", [0.02, 0.3, 3])
def test_admm_beats_the_revisions_that_it_replaces_whatever_the_curvature(
    correlation, two_sided, steps
):
    """A wide layer's G and H are nearly diagonal. In others, a few directions dominate."""
    random = np.random.default_rng(0)

    def curvature(size):
        directions = random.normal(size=(size, size // 32)) * np.sqrt(32 / size)
        return mx.array(np.eye(size) + correlation * directions @ directions.T, mx.float32)

    weight, hessian = mx.array(random.normal(size=(64, 256)), mx.float32), curvature(256)
    output_fisher = curvature(64) if two_sided else mx.eye(64)
    linear = Linear(weight, Precision(4, 64), output_fisher[None] if two_sided else None)

    def error(steps):
        miss = rounded_by(linear, Statistics(hessian, 0, 0), steps).expand() - weight
        return float(((output_fisher @ miss) * (miss @ hessian)).sum())

    assert error(steps) < error(0)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("bits", BITS)
def test_no_stage_does_harm_once_its_grid_is_stored(bits, dtype):
    weight, x = problem(0, rows=64, inputs=128, tokens=4000)
    weight[0] = 0
    precision, train = Precision(bits, 32), collect(x)

    def stored_error(rounded):
        miss = rounded.grid.through(dtype).expand(rounded.codes) - weight
        return float((miss * (miss @ train.hessian)).sum())

    def after(steps):
        return rounded_by(Linear(weight, precision), train, steps, dtype)

    layout = clipping.full_range(weight, precision).through(dtype)
    compensated = gptq.round_columns(weight, factorise(train.hessian), layout)
    refitted = gptq.revise(weight, train.hessian, compensated, dtype)
    assert stored_error(refitted) <= stored_error(compensated)
    assert stored_error(after(24)) <= stored_error(after(0))


@pytest.mark.parametrize("bits", [5, 6, 8])
def test_awq_leaves_a_fine_grid_that_absorbs_its_scales_exact(bits):
    weight, x = problem(0)
    producer = round_to_nearest(problem(1, rows=96)[0], Precision(bits, 32), mx.bfloat16)
    delicate = awq.needs_powers_of_two(producer.grid, mx.bfloat16)
    scales = awq_scales(weight, mx.square(x).mean(0), powers_of_two=delicate)
    folded = Fold("p", np.arange(96)).apply(Unpacked({"p": producer}, {}), scales)
    stored = folded.through(mx.bfloat16).expand()["p.weight"]
    assert mx.any(scales != 1)
    assert mx.array_equal(stored * scales[:, None], producer.expand())


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_storing_a_tuned_grid_loses_less_than_rounding_each_number(dtype):
    tuned = round_to_nearest(problem(0, rows=256)[0], Precision(4, 32), mx.float32)
    stored = tuned.through(dtype)
    settled, plain = (
        mx.square(layout.expand(tuned.codes) - tuned.expand()).sum()
        for layout in (stored.grid, tuned.grid.through(dtype))
    )
    assert settled < 0.7 * plain
    assert mx.array_equal(stored.through(dtype).expand(), stored.expand())


def test_asymmetric_calibration_undoes_a_real_upstream_error_and_ignores_noise():
    weight, source = problem(0, tokens=4000)

    def step(x):
        train, held_out = collect(x[:3000], source[:3000]), observed(x[3000:], source[3000:])
        whole = asymmetric.whole_step(weight, slice(0, 24), train, factorise(train.hessian))
        share = asymmetric.best_share(whole, weight, slice(None), held_out, Cluster().all_sum)
        return weight + share * whole

    damaged = 0.8 * source
    before, after = (
        mx.square(damaged @ w.T - source @ weight.T).mean() for w in (weight, step(damaged))
    )
    assert after < 0.2 * before
    # Here the calibration windows suggest a change that the held-out ones contradict.
    assert mx.array_equal(step(mx.concatenate([damaged[:3000], 1.2 * source[3000:]])), weight)


@pytest.mark.parametrize("reached", [0, 40])
def test_inputs_that_no_token_reached_give_finite_weights(reached):
    weight, x = problem(0)
    found = collect(x * (mx.arange(96) < reached))
    factors = factorise(found.hessian)
    aims = weight + asymmetric.whole_step(weight, slice(0, 24), found, factors)
    assert mx.square(rounded_by(Linear(aims, THREE_BITS), found).expand() - weight).mean() < 0.5
    assert mx.all(mx.isfinite(awq_scales(weight, factors.importance)))


@pytest.mark.parametrize("steps", [0, 2])
def test_experts_in_one_batch_are_rounded_as_each_is_alone(steps, monkeypatch):
    monkeypatch.setattr(cholesky, "MOST_GREAT_DIRECTIONS", 0)  # so that both are damped alike
    counts, problems = [600, 0, 37], [problem(seed) for seed in range(3)]
    tokens = [x[:count] for (_, x), count in zip(problems, counts, strict=True)]
    sums = expert_hessians.products(
        expert_hessians.Routed(mx.concatenate(tokens), [0, 600, 600, 637]), range(3)
    )
    hessians, _ = expert_hessians.from_sums(sums, 3, 96, None)
    recipe = dataclasses.replace(PRESETS["fast"], anneal_steps=steps)
    rounder = Rounder(recipe, mx.bfloat16)
    stack = Linear(mx.stack([weight for weight, _ in problems]), THREE_BITS)
    together = rounder.calibrated({0: stack}, factorise(hessians))[0]
    for expert, x in enumerate(tokens):
        seen = [Observation(x, None, mx.rsqrt(mx.square(x).mean(1, keepdims=True)))] * bool(len(x))
        own = statistics(seen, 96, Cluster())
        alone = rounded_by(Linear(problems[expert][0], THREE_BITS), own, steps)
        assert (together.codes[expert] == alone.codes).mean() > 0.97  # a tie may fall either way


def test_only_the_expert_that_needs_more_damping_gets_it():
    hessians = mx.array([[[1.0, 1.2], [1.2, 1.0]], [[1.0, 0.5], [0.5, 1.0]]])
    found = factorise(hessians).hessian
    assert found[0, 0, 0] > 1.2 and mx.array_equal(found[1], hessians[1])


@pytest.mark.parametrize(
    ("rows", "tile", "shares", "edges"),
    [
        ([512, 128, 128], None, (1, 1), [384, 768]),
        ([512, 128, 128], None, (1, 1, 1, 1), [256, 512, 768, 768]),
        ([1024], None, (3, 1), [768, 1024]),
        ([1536, 1536], 768, (1, 1, 1), [768, 2304, 3072]),
        ([576], 576, (1, 1), [576, 576]),
    ],
)
def test_rows_are_dealt_by_shares_in_whole_tiles_and_only_where_it_pays(rows, tile, shares, edges):
    hessians = [tile and mx.zeros((count // tile, tile, tile)) for count in rows]
    linears = [Linear(mx.zeros((n, 8)), THREE_BITS, g) for n, g in zip(rows, hessians, strict=True)]
    assert [span.stop for span in dealing.deal(linears, shares)] == edges


def test_a_long_sum_keeps_its_small_terms():
    terms = ({"x": mx.array(1.0 if i == 0 else 2e-8)} for i in range(5001))
    assert float(Cluster().all_sum(terms)["x"]) - 1 == pytest.approx(1e-4, rel=0.02)
