import mlx.core as mx
import pytest

from distq.stages.targets import relative_error

TOKENS, WIDTH = 2048, 16


def noise(seed, shape=(TOKENS, WIDTH)):
    return mx.random.normal(shape, key=mx.random.key(seed))


@pytest.fixture(params=["plain", "weighted"])
def gram(request):
    if request.param == "plain":
        return None
    root = noise(9, (WIDTH, WIDTH))
    return (root @ root.T / WIDTH)[None]


def test_one_runaway_token_does_not_outvote_the_rest(gram):
    target = noise(0)
    coarse, fine = target + 0.3 * noise(1), target + 0.25 * noise(2)
    fine[100] = 150 * fine[100]
    assert relative_error(fine, target, gram) < relative_error(coarse, target, gram)


def test_a_runaway_token_still_costs_more_the_further_it_runs(gram):
    target = noise(0, (1, WIDTH))
    errors = [float(relative_error(target * size, target, gram)) for size in (1.5, 3, 30, 300)]
    assert errors == sorted(set(errors))


def test_small_errors_are_plain_relative_squares():
    target = noise(0)
    assert float(relative_error(1.1 * target, target, None)) == pytest.approx(TOKENS / 100, 1e-4)


@pytest.mark.parametrize("size", [0.2, 20])
def test_the_gradient_is_that_of_the_value(gram, size):
    target = noise(0, (4, WIDTH))
    output, step = target + size * noise(1, target.shape), size / 100 * noise(2, target.shape)
    rise = relative_error(output + step, target, gram) - relative_error(output - step, target, gram)
    slope = (mx.grad(relative_error)(output, target, gram) * step).sum()
    assert float(2 * slope) == pytest.approx(float(rise), 1e-2)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_stays_so(gram, value):
    output = noise(0)
    output[3, 3] = value
    assert not mx.isfinite(relative_error(output, noise(0), gram))
