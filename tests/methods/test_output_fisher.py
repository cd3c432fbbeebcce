import itertools

import mlx.core as mx
import numpy as np
import pytest

from distq.methods import output_fisher
from distq.methods.allocation import Option, allocate, importance_under_gptq
from distq.settings import Precision
from tests.methods.test_rounding import THREE_BITS, problem, round_to_nearest


def fisher_of(pulls):
    return output_fisher.from_halves(
        *(output_fisher.tile_products(pulls[half::2]) for half in (0, 1))
    )


def test_row_feedback_lowers_the_weighted_error_in_every_tile(monkeypatch):
    monkeypatch.setattr(output_fisher, "_GREATEST_TILE", 48)
    weight, pulls = problem(0, rows=96, tokens=4000)
    fisher = fisher_of(pulls @ mx.random.normal((96, 8), key=mx.random.key(0)) @ weight[:8])
    assert fisher.shape == (2, 48, 48)

    def errors(feed):
        for _ in range(8):
            feed.settle(round_to_nearest(feed.next_aims(), THREE_BITS, mx.float32))
        miss = (feed.result().expand() - weight).T
        return (miss * output_fisher.weigh(miss, fisher)).reshape(96, 2, 48).sum((0, 2))

    plain, fed = (errors(output_fisher.RowFeedback(weight, g, 8)) for g in (None, fisher))
    assert mx.all(fed < 0.7 * plain)


def test_correlations_that_are_noise_are_dropped():
    fisher = fisher_of(mx.random.normal((200, 64), key=mx.random.key(0)))[0]
    assert mx.abs(fisher - mx.diag(mx.diag(fisher))).max() < 0.03


def test_the_first_tokens_huge_gradient_does_not_decide_the_fisher():
    pulls = mx.random.normal((8, 256, 64), key=mx.random.key(0))
    pulls[:, 0] = 100
    fisher = fisher_of(pulls.swapaxes(0, 1).flatten(0, 1))[0]
    assert mx.abs(fisher - mx.diag(mx.diag(fisher))).mean() < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_allocation_stays_within_the_budget_and_near_the_optimum(seed):
    random = np.random.default_rng(seed)
    options = {
        str(layer): [
            Option(int(size * bits), cost * 4.0**-bits, Precision(bits, 64))
            for bits in (2, 3, 4, 6)
        ]
        for layer, (size, cost) in enumerate(random.uniform(10, 30, (6, 2)))
    }
    budget = int(sum(layer[0].size for layer in options.values()) * random.uniform(1.2, 2.5))
    chosen = allocate(options, budget, dict.fromkeys(options, 1), {})
    picked = [next(o for o in options[path] if o.precision == chosen[path]) for path in options]
    fitting = (c for c in itertools.product(*options.values()) if sum(o.size for o in c) <= budget)
    assert sum(o.size for o in picked) <= budget
    assert sum(o.cost for o in picked) <= 1.2 * min(sum(o.cost for o in c) for c in fitting)


@pytest.mark.parametrize("inputs", [64, 512])
def test_a_column_is_priced_by_what_no_other_can_make_up_for_and_not_by_the_width(inputs):
    random = np.random.default_rng(0)
    own, shared = random.normal(size=(1024, inputs)), 10 * random.normal(size=(1024, 1))
    x = mx.array(own + shared, mx.float32)
    assert np.median(importance_under_gptq(x.T @ x / 1024, 1024)) == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("seed", range(30))
def test_a_layer_without_a_price_never_gets_fewer_bits_than_the_average(seed):
    random = np.random.default_rng(seed)
    weights = {str(layer): 64 * int(size) for layer, size in enumerate(random.integers(1, 99, 8))}
    unpriced = list(weights)[: random.integers(1, 9)]
    options = {
        path: [
            Option(size * bits // 8 + 4 * size // group, cost / 4**bits, Precision(bits, group))
            for bits in (2, 3, 4, 5, 6, 8)
            for group in (32, 64)
        ]
        for path, size in weights.items()
        for cost in [random.lognormal(0, 3) * (path not in unpriced)]
    }
    budget = int(sum(weights.values()) * random.uniform(2.5, 9) / 8)
    chosen = allocate(options, budget, weights, {})
    average = np.average([chosen[path].bits for path in weights], weights=list(weights.values()))
    assert min(chosen[path].bits for path in unpriced) >= average - 1e-9
    assert sum(o.size for p in options for o in options[p] if o.precision == chosen[p]) <= budget
