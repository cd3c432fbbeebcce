"""MLX Swift's way of finding a layer's precision, as its source has it, on what distq writes."""

import json

import numpy as np
import pytest

from benchmarks.sweep.sources import save_source
from distq.checkpoint.contract import violations
from tests import stock, vision
from tests.sources.saving import arrays_of

NEAREST = ("--preset", "nearest", "--group-size", 32)


def assert_swift_s_text_model_finds_each_precision(out, copies_head):
    entries = json.loads((out / "config.json").read_text())["quantization"]
    arrays = {name.removeprefix("language_model."): a for name, a in arrays_of(out).items()}
    if copies_head and "lm_head.weight" not in arrays:
        arrays |= {f"lm_head.{k}": arrays[f"model.embed_tokens.{k}"] for k in ("weight", "scales")}
    paths = [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]
    assert (
        len({arrays[f"{p}.weight"].shape[-1] / arrays[f"{p}.scales"].shape[-1] for p in paths}) > 1
    )
    for path in paths:
        entry, groups = entries.get(path, entries), arrays[f"{path}.scales"].shape[-1]
        words = groups * entry["group_size"] * entry["bits"] // 32
        assert arrays[f"{path}.weight"].shape[-1] == words, path


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_vision_model_s_text_layers_are_listed_under_swift_s_names(quantize, tmp_path, family):
    (source := tmp_path / "source").mkdir()
    out, _ = quantize(vision.save_model(source, family), *NEAREST, "--text-only")
    assert_swift_s_text_model_finds_each_precision(out, family == "gemma3")
    assert not any("vision" in name for name in arrays_of(out))

    config = json.loads((out / "config.json").read_text())
    del config["quantization"]["model.embed_tokens"]
    (out / "config.json").write_text(json.dumps(config))
    assert "MLX Swift knows" in " ".join(violations(out))


def test_gemma_3_with_its_tower_has_one_precision_or_says_why_not(quantize, tmp_path):
    (source := tmp_path / "source").mkdir()
    out, _ = quantize(vision.save_model(source, "gemma3"), *NEAREST)
    entries = json.loads((out / "config.json").read_text())["quantization"]
    assert entries.keys() == {"bits", "group_size", "mode"}
    assert "language_model.lm_head.scales" in arrays_of(out)
    assert "for text only" not in (out / "README.md").read_text()

    out, _ = quantize(source, *NEAREST, "--embed-bits", 8, name="mixed")
    assert "for text only" in (out / "README.md").read_text()
    assert "for text only" in (tmp_path / "mixed.distq.jsonl").read_text()
    assert_swift_s_text_model_finds_each_precision(out, True)


def test_deepseek_v3_keeps_kv_b_proj_and_mlx_lm_reads_it(quantize, tmp_path):
    source = save_source(tmp_path / "source", "deepseek_v3")
    out, _ = quantize(source, *NEAREST, "--bits", 8)
    names = " ".join(arrays_of(out))
    assert "layers.1.self_attn.kv_b_proj.weight" in names and "embed_q" not in names
    ours, theirs = stock.weights(out), stock.weights(source)
    for half in ("embed_q", "unembed_out"):
        name = f"model.layers.1.self_attn.{half}.weight"
        assert np.array_equal(ours[name], theirs[name])
