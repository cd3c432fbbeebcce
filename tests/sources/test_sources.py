import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.utils import quantize_model

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.evaluate.storage import Storage
from distq.settings import QuantizeSettings
from distq.sources.loading import load_whole
from distq.sources.locating import locate, locate_source
from distq.tracing.model import TracedModel
from distq.tracing.spill import Budget
from tests import stock, tiny
from tests.sources.saving import arrays_of, assert_same, opened, release

ONE = "model.safetensors"
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 16}


def source_weights(folder):
    return opened(locate_source(QuantizeSettings(model=str(folder))))


@pytest.mark.parametrize(
    ("names", "indexed"),
    [
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], False),
        (["weights.00.safetensors", "weights.01.safetensors"], False),
        (["first.safetensors", "second.safetensors"], True),
    ],
)
def test_shards_are_found_by_index_or_by_name(llama, tmp_path, names, indexed):
    arrays = arrays_of(llama)
    place = {key: names[number % 2] for number, key in enumerate(arrays)}
    shards = {name: {k: a for k, a in arrays.items() if place[k] == name} for name in names}
    folder = release(
        llama, tmp_path / "m", shards | {"consolidated.safetensors": {"x": mx.ones(1)}}
    )
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": place}))
    assert_same(source_weights(folder), arrays)


def test_an_index_left_by_a_converter_is_passed_over(llama, tmp_path):
    folder = release(llama, tmp_path / "m", {ONE: arrays_of(llama)})
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00005.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(source_weights(folder), arrays_of(llama))


def test_a_stale_shard_is_refused(llama, tmp_path):
    shards = dict.fromkeys(["model-a.safetensors", "model-b.safetensors"], arrays_of(llama))
    with pytest.raises(DistqError, match="stale shards"):
        source_weights(release(llama, tmp_path / "m", shards))


@pytest.mark.parametrize("head", [1, 2])
def test_a_transformer_prefix_buffers_and_a_repeated_head_are_dropped(make_model, tmp_path, head):
    arrays = arrays_of(make_model("gpt2"))
    old = {k.replace("model.", "transformer."): a.T if ".c_" in k else a for k, a in arrays.items()}
    old["transformer.h.0.attn.bias"] = old["transformer.h.0.attn.masked_bias"] = mx.array(1.0)
    old["lm_head.weight"] = head * arrays["model.wte.weight"]
    folder = release(make_model("gpt2"), tmp_path / "m", {ONE: old})
    if head == 2:
        with pytest.raises(DistqError, match="stores a head that differs"):
            source_weights(folder)
    else:
        assert_same(source_weights(folder), arrays)
        whole = load_whole(locate(str(folder)), False)
        assert_same(dict(tree_flatten(whole.parameters())), arrays)


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_that_ties_its_head_by_its_weights_opens_again(monkeypatch, tmp_path, tied):
    config = tiny.CONFIGS["gemma"] | {"sliding_window_pattern": 2}
    monkeypatch.setitem(tiny.CONFIGS, "gemma3_text", config)
    arrays = arrays_of(tiny.save_model(tmp_path, "gemma3_text"))
    if tied:
        del arrays["lm_head.weight"]
    assert_same(source_weights(release(tmp_path, tmp_path / "m", {ONE: arrays})), arrays)


@pytest.mark.parametrize(
    ("block", "suffix", "config"),
    [
        ((48, 96), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [48, 96]}),
        ((1, 256), "_scale", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
        ((256, 256), "_scale_inv", {"quant_method": "fp8", "weight_block_size": None}),
    ],
    ids=["blocks", "rows", "tensors"],
)
def test_fp8_releases_are_expanded(llama, quantize, tmp_path, block, suffix, config):
    arrays, expected, random = arrays_of(llama), arrays_of(llama), np.random.default_rng(0)
    names = [name for name in arrays if "_proj" in name]
    for name in names:
        rows, columns = arrays[name].shape
        scales = random.uniform(0.002, 0.008, (-(-rows // block[0]), -(-columns // block[1])))
        spread = mx.array(np.kron(scales, np.ones(block))[:rows, :columns])
        arrays[name] = mx.to_fp8(arrays[name] / spread)
        arrays[name + suffix] = mx.array(scales.squeeze() if scales.size == 1 else scales)
        arrays[name.replace("weight", "input_scale")] = mx.array(1.0)
        expected[name] = mx.from_fp8(arrays[name], mx.float32) * spread
    folder = release(llama, tmp_path / "m", {ONE: arrays}, names, quantization_config=config)
    assert_same(source_weights(folder), expected, tolerance=2**-8)

    out, report = quantize(folder, "--preset", "nearest", "--bits", 8)
    assert report["dtype"] == "bfloat16"
    assert stock.kl(llama, out, np.arange(24)[None]) < 0.1

    del arrays[names[0] + suffix]
    with pytest.raises(DistqError, match="scales are missing"):
        source_weights(
            release(llama, tmp_path / "n", {ONE: arrays}, names, quantization_config=config)
        )


@pytest.fixture
def mxfp4_release(monkeypatch, tmp_path):
    monkeypatch.setitem(tiny.CONFIGS, "gpt_oss", tiny.CONFIGS["llama"] | GPT_OSS)
    arrays = arrays_of(tiny.save_model(tmp_path, "gpt_oss"))
    for experts in (f"model.layers.{block}.mlp.experts" for block in (0, 1)):
        for leaf in ("weight", "bias"):
            pair = mx.stack([arrays.pop(f"{experts}.{p}_proj.{leaf}") for p in ("gate", "up")], 2)
            arrays[f"{experts}.gate_up_proj.{leaf}"] = pair.flatten(1, 2)
        for path in (f"{experts}.gate_up_proj", f"{experts}.down_proj"):
            words, scales = mx.quantize(arrays.pop(f"{path}.weight"), mode="mxfp4")
            arrays[f"{path}_blocks"] = words.view(mx.uint8).reshape(*scales.shape, 16)
            arrays[f"{path}_scales"], arrays[f"{path}_bias"] = scales, arrays.pop(f"{path}.bias")
    config = {"quant_method": "mxfp4"}
    return release(tmp_path, tmp_path / "m", {ONE: arrays}, quantization_config=config)


def test_mxfp4_experts_are_kept_exactly_unless_a_smaller_size_is_asked(
    mxfp4_release, quantize, distq
):
    out, _ = quantize(mxfp4_release, "--tesseraq-steps", 1)
    ours, theirs = stock.weights(out), stock.weights(mxfp4_release)
    stacks = [name for name, array in theirs.items() if array.ndim == 3]
    assert len(stacks) == 6 and all(mx.array_equal(ours[name], theirs[name]) for name in stacks)
    plan = json.loads(distq("quantize", "-m", mxfp4_release, "--bits", 3, "--dry-run", "--json")[1])
    assert plan["layers"][stacks[0].removesuffix(".weight")]["bits"] == 3


def test_an_mxfp4_release_is_read_as_stock_mlx_lm_reads_it(mxfp4_release, monkeypatch):
    folder, expected = mxfp4_release, stock.weights(mxfp4_release)
    assert_same(source_weights(folder), expected)

    # A block's experts are expanded a run at a time, and no stack whole.
    model, sizes, dequantize = TracedModel(locate(str(folder)), False, Cluster()), [], mx.dequantize
    monkeypatch.setattr("distq.sources.weights._EXPANDED_AT_ONCE", 1)
    poisoned = lambda w, *a, **k: dequantize(w, *a, **k) * (1 if len(w) == 1 else mx.nan)  # noqa: E731
    monkeypatch.setattr(mx, "dequantize", poisoned)
    for name, stack in model.read_block(1, Budget(10**9)).experts.items():
        sizes.append(stack.shape[0])
        assert mx.array_equal(stack.matrices(range(sizes[-1])), expected[name])
    assert len(sizes) == 3


@pytest.mark.parametrize("kind", [(32, 4, "mxfp4"), (16, 4, "nvfp4"), (32, 8, "mxfp8")])
def test_mlx_checkpoints_in_other_modes_open_as_floats(llama, tmp_path, kind):
    model, _, config = load(str(llama), return_config=True)
    model, config = quantize_model(model, config, *kind)
    arrays = dict(tree_flatten(model.parameters()))
    folder = release(llama, tmp_path / "m", {ONE: arrays}, **config)
    assert_same(opened(locate(str(folder))), stock.weights(folder))
    storage = Storage(TracedModel(locate(str(folder)), False, Cluster()), Cluster())
    assert storage.size_bytes == sum(array.nbytes for array in arrays.values())


def test_opening_reads_nothing_and_a_tensor_reads_only_itself(make_model, tmp_path):
    source = make_model(intermediate_size=1024)
    arrays = arrays_of(source)
    names = [name for name in arrays if "mlp" in name]
    for name in names:
        arrays[name], arrays[f"{name}_scale"] = mx.to_fp8(arrays[name]), mx.array(2.0)
    files = TracedModel(
        locate(str(release(source, tmp_path / "m", {ONE: arrays}, names))), False, Cluster()
    ).files
    mx.synchronize()
    before = mx.get_active_memory()
    weights = files.open()
    assert mx.get_active_memory() - before < 4096
    mx.eval(weights[names[0]])
    mx.synchronize()
    assert 0 < mx.get_active_memory() - before < 2 * weights[names[0]].nbytes


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"torch_dtype": "float16"}, "float16"),
        ({"torch_dtype": None, "text_config": {"dtype": "float32"}}, "float32"),
        ({"torch_dtype": "float8_e4m3fn"}, "bfloat16"),
    ],
)
def test_the_declared_dtype_is_one_that_can_be_stored(llama, tmp_path, config, dtype):
    assert locate(str(release(llama, tmp_path / "m", {}, **config))).declared_dtype == dtype
