"""Releases that come only in few bits, written here as their makers' tools write them."""

import json

import mlx.core as mx
import numpy as np
import pytest

from distq.errors import DistqError
from distq.methods import clipping
from distq.settings import Precision, QuantizeSettings
from distq.sources.locating import locate_source
from tests import stock, tiny
from tests.sources.saving import arrays_of, assert_same, opened, release

E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
WINDOWS = np.arange(96).reshape(3, 32)


def read(folder):
    return opened(locate_source(QuantizeSettings(model=str(folder))))


def scheme(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


def words_of(codes):
    nibbles = (codes + 8).astype(np.uint32).reshape(len(codes), -1, 8)
    return mx.array((nibbles << np.arange(0, 32, 4)).sum(-1).astype(np.uint32)).view(mx.int32)


def int4(path, shape, random, group=32, offset=False, reordered=False):
    codes, groups = random.integers(-8, 8, shape), np.arange(shape[1]) // group
    scales = mx.array(random.uniform(0.01, 0.03, (shape[0], groups[-1] + 1))).astype(mx.bfloat16)
    stored = {"weight_packed": words_of(codes), "weight_scale": scales}
    stored["weight_shape"] = mx.array(shape)
    if reordered:
        stored["weight_g_idx"] = mx.array(groups := random.permutation(groups), mx.int32)
    if offset:
        zeros = random.integers(-2, 3, scales.shape)
        stored["weight_zero_point"], codes = words_of(zeros.T).T, codes - zeros[:, groups]
    values = mx.array(codes) * scales.astype(mx.float32)[:, mx.array(groups)]
    return {f"{path}.{leaf}": array for leaf, array in stored.items()}, values


def nvfp4(path, shape, random, codes_as="weight", overall_as="weight_scale_2"):
    codes, overall = random.integers(0, 16, shape), 3e-4
    scales = mx.to_fp8(mx.array(random.uniform(30, 448, (shape[0], shape[1] // 16))))
    values = mx.array(E2M1[codes]) * mx.repeat(mx.from_fp8(scales, mx.float32), 16, 1) * overall
    stored = {codes_as: mx.array(codes[:, ::2] + 16 * codes[:, 1::2], mx.uint8)}
    stored[overall_as] = mx.array(overall if overall_as == "weight_scale_2" else [1 / overall])
    stored |= {"weight_scale": scales, "input_global_scale": mx.array(2.0)}
    return {f"{path}.{leaf}": array for leaf, array in stored.items()}, values


def int8(path, shape, random):
    codes, scales = (
        mx.array(random.integers(-127, 128, shape), mx.int8),
        mx.full((shape[0], 1), 1e-3),
    )
    return {f"{path}.weight": codes, f"{path}.weight_scale": scales}, codes * scales


def fp8_in_modelopt_blocks(path, shape, random):
    codes = mx.to_fp8(mx.array(random.normal(size=shape) * 50))
    scales = mx.array(random.uniform(1e-3, 2e-3, (shape[0] // 32, 1, shape[1] // 32, 1)))
    values = mx.from_fp8(codes, mx.float32).reshape(len(scales), 32, -1, 32) * scales
    return {f"{path}.weight": codes, f"{path}.weight_scale": scales}, values.reshape(shape)


def packed(source, folder, pack, entry, only="_proj", **options):
    """The release, and the weights that it stands for."""
    stored, values, random = arrays_of(source), arrays_of(source), np.random.default_rng(0)
    for name in [name for name in values if only in name]:
        for expert, matrix in enumerate(stack) if (stack := stored.pop(name)).ndim == 3 else ():
            path = name.replace("switch_mlp", f"experts.{expert}").removesuffix(".weight")
            path = (
                path.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")
            )
            own, found = pack(path, matrix.shape, random, **options)
            stored, values[name][expert] = stored | own, found.astype(mx.bfloat16)
        if stack.ndim == 2:
            own, found = pack(name.removesuffix(".weight"), stack.shape, random, **options)
            stored, values[name] = stored | own, found.astype(mx.bfloat16)
    fp8 = [n for n, a in stored.items() if a.dtype == mx.uint8]
    fp8 = [n for n in fp8 if pack is not nvfp4 or n.endswith("scale")]
    config = {"quantization_config": entry} if entry else {}
    return release(source, folder, {"model.safetensors": stored}, fp8, **config), values


INT4 = scheme(type="int", num_bits=4, symmetric=True, group_size=32)
BY_COMPRESSED_TENSORS = {"codes_as": "weight_packed", "overall_as": "weight_global_scale"}


@pytest.mark.parametrize(
    ("pack", "entry", "options"),
    [
        (int4, INT4, {}),
        (int4, scheme(type="int", num_bits=4), {"group": 128, "offset": True}),
        (int4, INT4, {"reordered": True}),
        (int8, scheme(type="int", num_bits=8), {}),
        (nvfp4, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, {}),
        (nvfp4, None, {}),
        (nvfp4, scheme(type="float", num_bits=4), BY_COMPRESSED_TENSORS),
        (fp8_in_modelopt_blocks, {"quant_method": "a_label_of_its_own"}, {}),
    ],
)
def test_each_format_is_read_by_its_tensors(llama, tmp_path, pack, entry, options):
    folder, values = packed(llama, tmp_path / "release", pack, entry, **options)
    assert_same(read(folder), values, 2**-8)


@pytest.mark.parametrize(("model_type", "only"), [("mixtral", "switch_mlp"), ("llama", "mlp")])
def test_int4_keeps_its_values_through_every_stage_unless_fewer_bits_are_asked(
    make_model, quantize, tmp_path, model_type, only
):
    folder, values = packed(make_model(model_type), tmp_path / "release", int4, INT4, only)
    stages = ["--preset", "best", "--awq", "--tesseraq-steps", 2, "--distill-steps", 2]
    out, _ = quantize(folder, *stages, "--anneal-steps", 1, "--group-size", 64)
    found, entries = stock.weights(out), json.loads((out / "config.json").read_text())
    for name in (name for name in values if "_proj" in name):
        precision = entries["quantization"].get(
            name.removesuffix(".weight"), entries["quantization"]
        )
        assert precision["group_size"] == (32 if only in name else 64)
        assert mx.array_equal(found[name].astype(mx.bfloat16), values[name]) == (only in name)
    assert quantize(folder, "--bits", 3, name="fewer")[1]["bits_per_weight"] < 4


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_grid_is_found_again_whichever_codes_a_group_has(dtype):
    random = np.random.default_rng(0)
    pools = [range(-8, 8), [3, -5, 7], [0], [6, -6], [7], [-8, 2, 4], [0, 5, -7]]
    codes = np.concatenate([random.choice(pool, (200, 32)) for pool in pools])
    scales = mx.array(random.uniform(-0.1, 0.1, (len(codes), 1))).astype(dtype)
    weight = (mx.array(codes) * scales.astype(mx.float32)).astype(dtype).astype(mx.float32)
    grid = clipping.symmetric_range(weight, Precision(4, 32), dtype).through(dtype)
    assert mx.array_equal(grid.expand(grid.nearest(grid.positions(weight))).astype(dtype), weight)


def test_a_lossy_copy_is_refused_with_its_original_and_a_stale_label_is_not(llama, tmp_path):
    arrays, label = arrays_of(llama), {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    merged = release(llama, tmp_path / "merged", {"model.safetensors": arrays}, **label)
    assert_same(read(merged), arrays)
    del arrays["model.layers.0.mlp.up_proj.weight"]
    arrays["model.layers.0.mlp.up_proj.qweight"] = mx.zeros((16, 256), mx.int32)
    copy = release(llama, tmp_path / "copy", {"model.safetensors": arrays}, **label)
    (copy / "README.md").write_text("---\nbase_model: maker/model\n---\n")
    with pytest.raises(DistqError, match=r"already quantized.* Give maker/model"):
        read(copy)


def test_a_release_that_also_exists_in_16_bits_says_so(llama, distq, text_file, tmp_path):
    folder, _ = packed(llama, tmp_path / "release", nvfp4, {"quant_algo": "NVFP4"})
    (folder / "README.md").write_text("---\nbase_model:\n- maker/model\n---\n")
    err = distq(*tiny.job(folder, tmp_path / "out", text_file), "--dry-run")[2]
    assert "quantized from maker/model, the better source" in err


def test_awq_lifts_nvfp4_scales_that_would_underflow(make_model, quantize, tmp_path):
    source = make_model(dtype="float32")
    arrays = arrays_of(source)
    for name in arrays:  # the same model, with weights as small as a large one's
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight")):
            arrays[name] /= 16
        arrays[name] *= {"layernorm": 16, "up_proj": 1 / 16}.get(
            next((key for key in ("layernorm", "up_proj") if key in name), ""), 1
        )
    small = release(source, tmp_path / "small", {"model.safetensors": arrays})
    assert stock.kl(source, small, WINDOWS) < 1e-6
    flags = ["--mode", "nvfp4", "--preset", "nearest", "--embed-bits", 8]
    usual, plain, lifted = (
        stock.kl(source, quantize(model, *flags, *more, name=str(number))[0], WINDOWS)
        for number, (model, more) in enumerate([(source, []), (small, []), (small, ["--awq"])])
    )
    assert lifted < 1.1 * usual < plain / 1.3


def test_a_release_of_thousands_of_tensors_is_read(make_model, quantize, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 344, "intermediate_size": 32}
    folder, values = packed(
        make_model("mixtral", **sizes), tmp_path / "release", int4, INT4, "switch"
    )
    assert len(mx.load(str(next(folder.glob("*.safetensors"))))) > 1024
    name = "model.layers.0.block_sparse_moe.switch_mlp.up_proj.weight"
    found = stock.weights(quantize(folder, "--preset", "nearest")[0])[name]
    assert mx.array_equal(found.astype(mx.bfloat16), values[name])
