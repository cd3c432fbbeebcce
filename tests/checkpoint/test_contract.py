import json
import shutil

import mlx.core as mx
import pytest
from mlx_lm import load
from mlx_lm.utils import quantize_model, save_config, save_model

from distq.checkpoint.contract import violations

LAYER = "model.layers.0.mlp.up_proj"


def stock_checkpoint(source, folder, group_size=64, bits=4, mode="affine"):
    model, _, config = load(str(source), return_config=True)
    model, config = quantize_model(model, config, group_size, bits, mode=mode)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def sound(llama, tmp_path_factory):
    return stock_checkpoint(llama, tmp_path_factory.mktemp("sound"))


def config(change):
    def edit(folder):
        document = json.loads((folder / "config.json").read_text())
        change(document)
        (folder / "config.json").write_text(json.dumps(document))

    return edit


def entry(key, value):
    return config(lambda document: document["quantization"].update({key: value}))


def weights(change, metadata="mlx"):
    def edit(folder):
        arrays = mx.load(str(folder / "model.safetensors"))
        mx.eval(arrays)
        change(arrays)
        mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": metadata})

    return edit


def copy_shard(name):
    def edit(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "model.safetensors", folder / name)

    return edit


def index(shard):
    document = json.dumps({"weight_map": {"lm_head.weight": shard}})
    return lambda folder: (folder / "model.safetensors.index.json").write_text(document)


def widen(arrays):
    arrays |= {k: arrays[k].astype(mx.float32) for k in (f"{LAYER}.scales", f"{LAYER}.biases")}


@pytest.mark.parametrize("kind", [(32, 3, "affine"), (32, 4, "mxfp4"), (16, 4, "nvfp4")])
def test_what_stock_mlx_lm_writes_keeps_the_contract(llama, tmp_path, kind):
    assert violations(stock_checkpoint(llama, tmp_path, *kind)) == []


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda m: (m / "config.json").write_text("[]"), "no readable config.json"),
        (lambda m: [f.unlink() for f in m.glob("tokenizer*")], "no tokenizer"),
        (lambda m: (m / "model.safetensors").rename(m / "weights.00.safetensors"), "Rename"),
        (lambda m: (m / "model.safetensors").write_bytes(b"abc"), "damaged"),
        (copy_shard("model-old.safetensors"), "in several shards"),
        (copy_shard("work/block-0.safetensors"), "not among the model's shards"),
        (index("../model.safetensors"), "points outside"),
        (index("model-2.safetensors"), "not in the folder"),
        (index("model.safetensors"), "disagree"),
        (weights(lambda w: None, metadata="pt"), "LM Studio"),
        (weights(lambda w: w.pop(f"{LAYER}.scales")), "without scales"),
        (weights(lambda w: w.pop(f"{LAYER}.biases")), "do not fit the mode"),
        (weights(widen), "float32 scales"),
        (config(lambda c: c.pop("quantization")), 'no "quantization"'),
        (config(lambda c: c.update(vision_config={"depth": 2})), "no vision weights"),
        (config(lambda c: c.update(model_file="own.py")), "own.py"),
        (entry("bits", 7), "lacks bits and group_size"),
        (entry("method", "awq"), "MLX Swift"),
        (entry(LAYER, {"bits": 4}), "MLX Swift"),
        (entry(LAYER, {"bits": 3, "group_size": 64}), "shapes do not fit"),
        (entry(LAYER, False), "says not"),
        (entry("model.norm", {"bits": 4, "group_size": 64}), "not packed"),
    ],
)
def test_each_breach_is_named(sound, tmp_path, damage, said):
    damage(shutil.copytree(sound, tmp_path / "model"))
    assert said in "\n".join(violations(tmp_path / "model"))
