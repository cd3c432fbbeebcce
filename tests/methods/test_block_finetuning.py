import math

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.methods import block_finetuning, descent
from distq.stages.sums_over_ranks import mean_gradients


def test_gradients_repair_what_no_correction_of_the_last_layer_can():
    random = np.random.default_rng(0)
    x, first, second = (mx.array(random.normal(size=s)) for s in ((17, 64, 16), (32, 16), (8, 32)))
    wanted = mx.maximum(x @ first.T, 0) @ second.T
    spoilt = first + 0.1 * mx.array(random.normal(size=first.shape))
    hidden = mx.maximum(x[:16] @ spoilt.T, 0).flatten(0, 1)
    corrected = mx.array(np.linalg.lstsq(hidden, wanted[:16].flatten(0, 1))[0].T)

    def loss(weights, batch):
        output = mx.maximum(x[batch[0]] @ weights["first"].T, 0) @ weights["second"].T
        return mx.square(output - wanted[batch[0]]).sum(), 64

    start = {"first": spoilt, "second": corrected}
    minibatches = ([(window,) for window in run] for run in descent.minibatches(16, 2, [0]))
    gradients = mean_gradients(loss, minibatches, Cluster())
    *_, tuned = block_finetuning.tune(start, gradients, 64)
    assert loss(tuned, (16,))[0] < 0.5 * loss(start, (16,))[0]


@pytest.mark.parametrize(
    ("loss", "share"),
    [
        (lambda s: 1 + (s - 0.4) ** 2, 0.4),  # the whole change does harm
        (lambda s: 1 + (s - 0.8) ** 2, 0.8),
        (lambda s: 1 + (s - 3) ** 2, 1),
        (lambda s: 1 - s**2 / 2, 1),
        (lambda s: 1 + s, 0),
        (lambda s: math.nan if s == 1 else 1 - s, 0),
    ],
)
def test_as_much_of_a_tuning_is_kept_as_helps(loss, share):
    losses = map(loss, block_finetuning.TRIED_SHARES)
    assert block_finetuning.best_share(*losses) == pytest.approx(share)
