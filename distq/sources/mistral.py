"""Mistral's own format: params.json, other names for the tensors, and tekken.json."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx

from distq.errors import DistqError
from distq.methods.weights import Weights
from distq.sources.loaders import Config, mlx_vlm_family, require_mlx_vlm

PARAMS_FILE = "params.json"
_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings",
    **{key: key for key in ("max_position_embeddings", "head_dim", "vocab_size", "rope_theta")},
}
_NAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(norm|layers)\.": r"model.\1.",
    r"^(model.*)\.attention_norm\.": r"\1.input_layernorm.",
    r"^(model.*)\.ffn_norm\.": r"\1.post_attention_layernorm.",
    r"^(model.*)\.attention\.w([qkvo])\.": r"\1.self_attn.\2_proj.",
    r"^(model.*)\.feed_forward\.(experts|gate)\.": r"\1.block_sparse_moe.\2.",
    r"^(model.*)\.feed_forward\.w1\.": r"\1.mlp.gate_proj.",
    r"^(model.*)\.feed_forward\.w2\.": r"\1.mlp.down_proj.",
    r"^(model.*)\.feed_forward\.w3\.": r"\1.mlp.up_proj.",
}


def config_of(folder: Path, name: str) -> Config:
    """The config.json that the same model has in transformers' format, less any vision tower."""
    params = json.loads((folder / PARAMS_FILE).read_bytes())
    if params.get("kv_lora_rank") or params.get("hybrid_layer_pattern"):
        return _of_mlx_vlm(params, folder, name)
    given = {ours: params[key] for key, ours in _SETTINGS.items() if params.get(key) is not None}
    config = {"model_type": "mistral", "tie_word_embeddings": False, "dtype": "bfloat16"} | given
    if moe := params.get("moe"):
        config |= {"model_type": "mixtral", "num_local_experts": moe["num_experts"]}
        config["num_experts_per_tok"] = moe["num_experts_per_tok"]
    if window := params.get("sliding_window"):
        windows = window if isinstance(window, list) else [window]
        kinds = ["sliding_attention" if one else "full_attention" for one in windows]
        config["layer_types"] = (kinds * params["n_layers"])[: params["n_layers"]]
        config["sliding_window"] = max(filter(None, windows), default=None)
    if yarn := params.get("yarn"):
        rope = {"rope_type": "yarn", "rope_theta": params["rope_theta"], "factor": yarn["factor"]}
        rope |= {"beta_fast": yarn["beta"], "beta_slow": yarn["alpha"], "mscale": 1.0}
        rope["original_max_position_embeddings"] = yarn["original_max_position_embeddings"]
        rope["mscale_all_dim"] = float(not yarn.get("apply_scale", True))
        rope["llama_4_scaling_beta"] = (params.get("llama_4_scaling") or {}).get("beta", 0.0)
        config |= {"model_type": "ministral3", "rope_parameters": rope}
    return config


def _of_mlx_vlm(params: Config, folder: Path, name: str) -> Config:
    """mlx-vlm translates the settings of Mistral's large models, and reads their own names."""
    require_mlx_vlm(name, "is one of Mistral's models that mlx-lm lacks")
    from mlx_vlm.utils import load_config

    config: Config = load_config(folder)
    if "model_type" in config:
        return config
    if params.get("hybrid_layer_pattern"):
        raise DistqError(f"mlx-vlm cannot read {PARAMS_FILE} of {name}. Give it a config.json.")
    return dict(mlx_vlm_family("mistral_large3").config.config_from_params(params))


def remark(folder: Path, name: str) -> str:
    has_template = (
        any(folder.glob("chat_template.*")) or (folder / "tokenizer_config.json").exists()
    )
    can_write_one = (folder / "tekken.json").exists() and find_spec("mistral_common")
    return f"{name} is in Mistral's own format. Any vision tower in it may be left out." + (
        " It has no chat template. For a chat model, put its chat_template.jinja in the folder, "
        "or pip install mistral-common, which writes one from tekken.json."
    ) * (not (has_template or can_write_one))


def renamed(config: Config, arrays: Weights) -> Weights:
    """Under transformers' names, with each head's rotary pairs in halves and not side by side."""
    if "tok_embeddings.weight" not in arrays or config.get("vision_config"):
        return arrays
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    found = {}
    for name, array in arrays.items():
        for pattern, ours in _NAMES.items():
            name = re.sub(pattern, ours, name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = mx.unflatten(array, 0, (-1, size // 2, 2)).swapaxes(1, 2).reshape(array.shape)
        if name.startswith(("model.", "lm_head.")):
            found[name] = array
    return found
