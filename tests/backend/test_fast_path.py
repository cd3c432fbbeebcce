import subprocess
import sys
import tracemalloc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from distq.backend import device
from distq.backend.kernels import differentiating, fast_kernels, own_traces

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not device.on_cpu(), reason="the fast path is for Linux CPUs"
)


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_mlx_binds_matmul_to_openblas():
    code = "import distq.backend as b; assert b.prepare() is None; import mlx.core as mx\n"
    code += "assert (mx.ones((64, 64)) @ mx.ones((64, 64)))[0, 0] == 64"
    result = python(code, env={"LD_DEBUG": "bindings"})
    bindings = [line for line in result.stderr.splitlines() if "`cblas_sgemm'" in line]
    assert result.returncode == 0
    assert any("libmlx" in line and "to /proc/self/fd/" in line for line in bindings)


@pytest.mark.parametrize(
    ("before", "remedy"),
    [
        ("import mlx.core", "from distq import load"),
        ("import sys; sys.modules['scipy_openblas32'] = None", "pip install"),
    ],
)
def test_a_missing_fast_path_is_announced_with_its_remedy(before, remedy):
    said = python(f"{before}\nimport distq.backend as b; print(b.prepare())").stdout
    assert "fast path is off" in said
    assert remedy in said


def test_a_trace_made_by_stock_mlx_does_not_serve_a_job(fused):
    x = mx.linspace(-9, 9, 4001)
    used, fresh = mx.compile(lambda x: mx.sigmoid(x) * x), mx.compile(lambda x: mx.sigmoid(x) * x)
    stock = used(x)
    with fast_kernels(), own_traces():
        assert mx.array_equal(used(x), fresh(x)) and not mx.array_equal(used(x), stock)


def test_contexts_that_overlap_restore_mlx_when_the_last_one_ends():
    stock, first, second = mx.sigmoid, fast_kernels(), fast_kernels()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert mx.sigmoid is not stock
    second.__exit__(None, None, None)
    assert mx.sigmoid is stock


def values_and_gradients(function, *arguments):
    mix = mx.random.normal(function(*arguments).shape, key=mx.random.key(9))
    positions = list(range(len(arguments)))
    gradients = mx.grad(lambda *a: (function(*a) * mix).sum(), positions)(*arguments)
    return [function(*arguments), *(gradients if len(arguments) > 1 else [gradients])]


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "gelu_approx", "attention"])
def test_stand_ins_match_mlx(name, fused):
    mx.random.seed(0)
    if name == "attention":
        arguments = [2 * mx.random.normal((2, heads, 150, 16)) for heads in (6, 2, 2)]

        def function(q, k, v):
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask="causal")
    else:
        arguments = [mx.concatenate([mx.linspace(-40, 40, 4001), mx.array([0, 1e-9, -1e12, 1e12])])]
        arguments = [arguments[0][:-2]] if name == "gelu_approx" else arguments

        def function(x):
            return getattr(nn if name == "gelu_approx" else mx, name)(x)

    stock = mx.sigmoid
    with fast_kernels():
        assert mx.sigmoid is not stock
        found = values_and_gradients(function, *arguments)
        with differentiating():
            found += values_and_gradients(function, *arguments)
    assert mx.sigmoid is stock
    for ours, theirs in zip(found, 2 * values_and_gradients(function, *arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * float(mx.abs(theirs).max()))


def test_attention_leaves_no_memory_behind_that_a_plan_would_not_count():
    q, k = mx.ones((1, 16, 1024, 8)), mx.ones((1, 1, 1024, 8))
    tracemalloc.start()
    with fast_kernels():
        mx.eval(mx.fast.scaled_dot_product_attention(q, k, k, scale=1, mask="causal"))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < q.nbytes
