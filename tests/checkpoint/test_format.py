import json

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open

from distq.methods.affine import LEAVES, pack_codes, rows_of
from distq.settings import BITS, GROUP_SIZES
from distq.stages.context import Context
from tests import stock


@pytest.mark.parametrize("bits", BITS)
def test_mlx_unpacks_the_codes_that_were_packed(bits):
    codes = mx.array(np.random.default_rng(bits).integers(0, 2**bits, (5, 128), dtype=np.uint8))
    unit = mx.ones((5, 2)), mx.zeros((5, 2))
    assert mx.array_equal(mx.dequantize(pack_codes(codes, bits), *unit, 64, bits), codes)


@pytest.mark.parametrize("bits", BITS)
def test_expanding_equals_mlx_and_takes_little_more_memory_than_its_result(bits):
    stored = mx.quantize(mx.random.normal((3, 200, 256), key=mx.random.key(bits)), 64, bits)
    mx.eval(stored)
    mx.reset_peak_memory()
    layer = {f"layer.{leaf}": array for leaf, array in zip(LEAVES, stored, strict=True)}
    before, found = mx.get_active_memory(), rows_of(layer, "layer", 256, None)
    mx.eval(found)
    assert mx.get_peak_memory() - before < 2.5 * found.nbytes
    assert mx.array_equal(found, mx.dequantize(*stored, 64, bits))


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS)
def test_stock_mlx_lm_loads_the_tuned_weights(quantize, make_model, monkeypatch, bits, group_size):
    tuned = {}

    def watched(context, unpacked, pack=Context.pack):
        tuned.update(unpacked.through(context.dtype).expand())
        return pack(context, unpacked)

    monkeypatch.setattr(Context, "pack", watched)
    flags = ["--bits", bits, "--embed-bits", bits, "--group-size", group_size, "--num-samples", 6]
    out, _ = quantize(make_model(num_hidden_layers=1), *flags, "--tesseraq-steps", 2)

    loaded = stock.weights(out)
    assert loaded.keys() == tuned.keys()
    for name, weight in tuned.items():
        np.testing.assert_allclose(loaded[name], weight, rtol=0, atol=1e-6, err_msg=name)
    config = json.loads((out / "config.json").read_text())
    assert config["quantization"] == {"bits": bits, "group_size": group_size, "mode": "affine"}


def test_the_folder_is_what_every_loader_expects(quantize, make_model, monkeypatch):
    monkeypatch.setattr("distq.checkpoint.shards.SHARD_BYTES", 60_000)
    source = make_model(chat=True)
    out, report = quantize(source, "--bits", 3, "--embed-bits", 4, "--head-group-size", 32)

    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = sorted(out.rglob("*.safetensors"))
    assert len(shards) > 2
    assert sorted(set(index["weight_map"].values())) == [shard.name for shard in shards]
    arrays = {}
    for shard in shards:
        with safe_open(shard, "numpy") as opened:
            assert opened.metadata() == {"format": "mlx"}
        arrays |= mx.load(str(shard))
    assert arrays.keys() == index["weight_map"].keys()
    assert {array.dtype for array in arrays.values()} == {mx.bfloat16, mx.uint32}
    assert sum(array.nbytes for array in arrays.values()) == report["size_bytes"]

    config = json.loads((out / "config.json").read_text())
    assert config.pop("quantization_config") == config["quantization"]
    assert config.pop("quantization") == {
        "bits": 3,
        "group_size": 64,
        "mode": "affine",
        "model.embed_tokens": {"bits": 4, "group_size": 64},
        "lm_head": {"bits": 4, "group_size": 32},
    }
    assert config == json.loads((source / "config.json").read_text())
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "out.distq.jsonl"]


def test_awkward_widths_take_a_smaller_group_or_stay_whole(quantize, make_model):
    source = make_model(hidden_size=96, intermediate_size=200, num_attention_heads=6)
    out, report = quantize(source)
    notes = report["layer_notes"]
    assert notes["model.layers.1.mlp.up_proj"].startswith("groups of 32")
    assert notes["model.layers.1.mlp.down_proj"].startswith("not quantized")
    windows = np.arange(48).reshape(2, 24)
    assert stock.kl(source, out, windows) < 0.2


@pytest.mark.parametrize(
    ("stored", "flags"), [("float16", []), ("float32", ["--dtype", "float16"])]
)
def test_scales_take_the_chosen_dtype(quantize, make_model, stored, flags):
    out, _ = quantize(make_model(dtype=stored), *flags)
    arrays = mx.load(str(out / "model.safetensors"))
    assert {array.dtype for array in arrays.values()} == {mx.float16, mx.uint32}
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float16"


def test_routers_keep_eight_bits(quantize, make_model):
    out, _ = quantize(make_model("mixtral"), "--bits", 3, "--embed-bits", 3, "--preset", "nearest")
    config = json.loads((out / "config.json").read_text())["quantization"]
    deviating = {path: entry["bits"] for path, entry in config.items() if isinstance(entry, dict)}
    assert deviating == {f"model.layers.{i}.block_sparse_moe.gate": 8 for i in (0, 1)}


def test_a_vision_config_is_not_kept_without_its_weights(distq, make_model, tmp_path):
    source = make_model(vision_config={"patch_size": 14})
    _, _, err = distq("quantize", "-m", source, "--mlx-path", tmp_path / "o", "--preset", "nearest")
    assert "takes no images" in err
    assert "vision_config" not in json.loads((tmp_path / "o" / "config.json").read_text())
