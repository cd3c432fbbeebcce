"""Families that only mlx-vlm runs, as tiny random models in their published layouts."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from benchmarks.sweep import stock
from distq.sources.loading import build, load_whole
from distq.sources.locating import locate
from tests import tiny
from tests.sources.saving import release

pytest.importorskip("mlx_vlm")

_SHARED = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 32}
_SHARED |= {"vocab_size": tiny.VOCABULARY, "intermediate_size": 64, "moe_intermediate_size": 64}
_SHARED |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "max_position_embeddings": 128}
_SHARED |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
_INDEXER = {"index_head_dim": 32, "index_n_heads": 32, "index_topk": 24, "q_lora_rank": 64}
_INDEXER |= {"qk_rope_head_dim": 16, "n_routed_experts": 4, "n_shared_experts": 1}
CONFIGS = {
    "deepseek_v4": _INDEXER
    | {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "num_key_value_heads": 1}
    | {
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 16,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 3,
    },
    "minimax_m3": {"num_local_experts": 4, "moe_layer_freq": [0, 1, 1], "rotary_dim": 16}
    | {"dense_intermediate_size": 64, "shared_intermediate_size": 64},
    "step3p7": {"num_experts": 4, "moe_layers_enum": "1,2", "share_expert_dim": 64}
    | {"layer_types": ["full_attention", *["sliding_attention"] * 2], "sliding_window": 16},
    "glm_moe_dsa": _INDEXER
    | {"indexer_types": ["full", "shared", "shared"], "kv_lora_rank": 32, "qk_nope_head_dim": 32}
    | {"v_head_dim": 32, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    | {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}, "num_key_value_heads": 4}
    | {"transformers_version": "5.12.0"},
}
_AS_DEEPSEEK_NAMES_THEM = {
    r"^(language_model\.)(model\.)?": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "e_score_correction_bias": "bias",
    **{f"{name}_proj": f"w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
    "weights_w": "weights_proj",
}


def save(folder, model_type):
    """Under the names of mlx-vlm's own model."""
    folder.mkdir()
    config = _SHARED | CONFIGS[model_type] | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(folder)
    random, weights = np.random.default_rng(0), {}
    for name, start in tree_flatten(build(locate(str(folder)), None).parameters()):
        if "tid2eid" in name:
            weights[name] = mx.array(random.random((len(start), 4)).argsort()[:, :2], start.dtype)
        elif name.endswith("weight") and start.ndim == 1:
            weights[name] = start.astype(mx.bfloat16)
        else:
            values = random.normal(size=start.shape) / start.shape[-1] ** 0.5
            weights[name] = mx.array(values / (4 if start.ndim == 1 else 1), mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder, weights


def as_deepseek_releases_it(source, weights, folder):
    """FP4 experts one by one, and FP8 attention, each with powers of two for scales."""
    stored, fp8 = {}, []
    for name, array in weights.items():
        for pattern, theirs in _AS_DEEPSEEK_NAMES_THEM.items():
            name = re.sub(pattern, theirs, name)
        path = name.removesuffix(".weight")
        if "switch_mlp" in name:
            for expert, matrix in enumerate(array):
                words, scales = mx.quantize(matrix, mode="mxfp4")
                own = path.replace("switch_mlp", f"experts.{expert}")
                stored |= {f"{own}.weight": words.view(mx.int8), f"{own}.scale": scales}
        elif ".attn.wq" in name or "wo_a" in name:
            fp8.append(name)
            stored[name] = mx.to_fp8(array.flatten(0, -2).astype(mx.float32) * 256)
            stored[f"{path}.scale"] = mx.full((1, 1), 127 - 8, mx.uint8)
        else:
            stored[name] = array
    e8m0 = [name for name in stored if name.endswith(".scale")]
    entry = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    shards = {"model.safetensors": stored}
    return release(source, folder, shards, fp8, e8m0, quantization_config=entry, expert_dtype="fp4")


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_default_preset_gives_what_stock_mlx_vlm_runs(distq, text_file, tmp_path, model_type):
    source, weights = save(tmp_path / "plain", model_type)
    if model_type == "deepseek_v4":
        source = as_deepseek_releases_it(source, weights, tmp_path / "released")
    flags = ["--preset", "balanced", "--tesseraq-steps", 1, "--num-samples", 4, "--bits", 8]
    status, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), *flags)
    assert (status, "Loader: mlx-vlm" in err) == (0, True), err
    assert ("keep the source's own values" in err) == (model_type == "deepseek_v4")
    assert "mlx_vlm.generate --model ." in (tmp_path / "out/README.md").read_text()
    windows, original = np.arange(96).reshape(3, 32), load_whole(locate(str(source)), False)
    original.set_dtype(mx.float32)
    expected, found = (
        stock.predict(m, windows) for m in (original, stock.load(tmp_path / "out")[0])
    )
    # At any bits, a near tie in a random indexer or router flips for a few of the tokens.
    assert np.quantile((np.exp(expected) * (expected - found)).sum(-1), 0.9) < 0.005
    assert stock.mean_kl(expected, found[::-1]) > max(0.1, 10 * stock.mean_kl(expected, found))
    assert distq("generate", "-m", tmp_path / "out", "-p", "dame", "--max-tokens", 2)[0] == 0


def test_without_mlx_vlm_the_error_gives_the_command(distq, tmp_path, monkeypatch):
    source, _ = save(tmp_path / "source", "minimax_m3")
    monkeypatch.setattr("distq.sources.loaders.importlib.util.find_spec", lambda _: None)
    status, _, err = distq("quantize", "-m", source, "--dry-run")
    assert (status, "pip install mlx-vlm" in err) == (1, True)
