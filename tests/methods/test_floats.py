import json

import mlx.core as mx
import numpy as np
import pytest

from distq.methods import affine, clipping, grid
from distq.settings.quantize import FLOAT_MODES
from tests import stock


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_what_is_packed_is_what_mlx_expands_and_no_worse_than_its_own_rounding(mode):
    random, precision = np.random.default_rng(0), FLOAT_MODES[mode]
    weight = mx.array(random.standard_t(4, (64, 128)) * np.logspace(-3, 1, 64)[:, None], mx.float32)
    weight[0] = 0
    found = clipping.search_range(weight, mx.ones(128), precision)
    rounded = grid.round_positions(found, found.positions(weight))
    leaves = affine.pack_layer(rounded, mx.bfloat16)
    theirs = mx.dequantize(leaves["weight"], leaves["scales"], mode=mode, dtype=mx.float32)
    assert mx.array_equal(theirs, rounded.expand())
    assert mx.array_equal(
        theirs, affine.rows_of({f"w.{k}": a for k, a in leaves.items()}, "w", 128, None)
    )
    plain = mx.dequantize(*mx.quantize(weight, mode=mode), mode=mode, dtype=mx.float32)
    assert mx.square(theirs - weight).sum() <= mx.square(plain - weight).sum()
    assert sum(a.nbytes for a in leaves.values()) == affine.layer_bytes(
        weight.size, precision, "bfloat16"
    )


@pytest.mark.parametrize(("mode", "model_type"), [("mxfp4", "mixtral"), ("nvfp4", "llama")])
def test_calibration_helps_small_floats_in_stock_mlx_lm(quantize, make_model, mode, model_type):
    source, flags = make_model(model_type), ["--mode", mode, "--embed-bits", 8]
    nearest, plain = quantize(source, *flags, "--preset", "nearest", name="nearest")
    every_stage = ["--anneal-steps", 1, "--tesseraq-steps", 1, "--distill-steps", 1]
    out, report = quantize(source, *flags, *every_stage)
    assert json.loads((out / "config.json").read_text())["quantization"]["mode"] == mode
    assert report["quality"]["kl"] < 0.8 * plain["quality"]["kl"]
    windows = np.arange(192).reshape(4, 48)
    assert stock.kl(source, out, windows) < stock.kl(source, nearest, windows)
