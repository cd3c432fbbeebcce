"""The types of which transformers saves a config or a tensor otherwise than MLX's loaders read it.

`benchmarks/oracle` finds them, and checks each entry against transformers.
"""

from collections.abc import Callable
from typing import Any

from distq.sources.loaders import Config

_MAMBA_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}
# By type, what mlx-lm requires and transformers no longer writes.
IMPLIED: dict[str, Callable[[Config], Config]] = {
    "apertus": lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "exaone4": lambda c: {
        "sliding_window_pattern": "".join("GL"["sliding" in kind] for kind in c["layer_types"])
    },
    "exaone_moe": lambda c: {"is_moe_layer": [kind == "sparse" for kind in c["mlp_layer_types"]]},
    "gemma4_text": lambda c: {
        "global_head_dim": _by_block(c, "head_dim"),
        "num_global_key_value_heads": _by_block(c, "num_key_value_heads"),
    },
    "glm_moe_dsa": lambda _: {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    "granitemoehybrid": lambda c: {
        "layer_types": [_MAMBA_KINDS.get(kind, kind) for kind in c["layer_types"]],
        "position_embedding_type": "nope",
    },
    "lfm2": lambda c: {"block_dim": c["hidden_size"]},
    "mamba2": lambda c: {"intermediate_size": c["expand"] * c["hidden_size"]},
    "minimax_m2": lambda c: {
        "shared_intermediate_size": 0,
        "rotary_dim": int(c["head_dim"] * c.get("partial_rotary_factor", 1)),
    },
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "solar_open": lambda c: {
        "intermediate_size": c["moe_intermediate_size"],
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 1.0,
    },
}


# By type, parts of tensors' names that transformers does not change back when it saves a model.
RENAMED = {
    "kimi_k25": {".model.blocks.": ".model.layers.", "model.mm_projector.": "mm_projector."},
    "deepseek_v4": {".attn.norm.": ".attn.kv_norm.", "hc_head.hc_": "hc_head."},
}


def restated(text: Config, reference: Any) -> Config:
    """The loader's keys for settings that transformers spells otherwise. reference: its config."""
    of_type = _RESTATED.get(reference.model_type)
    return of_type(text, reference) if of_type else {}


def _of_deepseek_v4(text: Config, reference: Any) -> Config:
    main, compress = (reference.rope_parameters[kind] for kind in ("main", "compress"))
    scaling = {"type": compress["rope_type"], **compress}
    return (
        {
            "compress_ratios": [reference.compress_rates.get(k, 0) for k in reference.layer_types],
            "num_hash_layers": reference.mlp_layer_types.count("hash_moe"),
            "rope_theta": main["rope_theta"],
            "compress_rope_theta": compress["rope_theta"],
            "rope_scaling": None if scaling["type"] == "default" else scaling,
        }
        if "layer_types" in text
        else {}
    )


def _of_mimo(text: Config, reference: Any) -> Config:
    """mlx-lm reads the keys of Xiaomi's own code, but counts the token itself in a window."""
    same = {f"swa_{key}": text[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")}
    implied = same | {
        "swa_num_key_value_heads": 2 * text["num_key_value_heads"],
        "swa_rope_theta": reference.rope_parameters["sliding_attention"]["rope_theta"],
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in reference.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in reference.mlp_layer_types],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "n_shared_experts": None,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }
    absent = {key: value for key, value in implied.items() if key not in text}
    return absent | {"sliding_window_size": reference.sliding_window}


def _of_minimax_m3(text: Config, reference: Any) -> Config:
    """transformers takes no notice of rotary_dim."""
    share = reference.rope_parameters.get("partial_rotary_factor", 1)
    return {"rotary_dim": int(reference.head_dim * share)} if "rope_parameters" in text else {}


def _of_step(text: Config, reference: Any) -> Config:
    if "mlp_layer_types" not in text:
        return {}
    ropes = [reference.rope_parameters[kind] for kind in reference.layer_types]
    sparse = (str(i) for i, kind in enumerate(reference.mlp_layer_types) if kind == "sparse")
    sliding = {"num_attention_heads": reference.num_sliding_attention_heads}
    return {
        "moe_layers_enum": ",".join(sparse),
        "attention_other_setting": sliding | {"num_attention_groups": text["num_key_value_heads"]},
        "rope_theta": [rope["rope_theta"] for rope in ropes],
        "partial_rotary_factors": [rope.get("partial_rotary_factor", 1.0) for rope in ropes],
        "yarn_only_types": ["full_attention"],
        "use_head_wise_attn_gate": True,
        "use_moe_router_bias": True,
        "moe_router_activation": "sigmoid",
    }


_RESTATED = {
    "deepseek_v4": _of_deepseek_v4,
    "mimo_v2_flash": _of_mimo,
    "minimax_m3_vl_text": _of_minimax_m3,
    "step3p5": _of_step,
}


def _by_block(text: Config, name: str) -> object:
    """The value of the blocks that have one of their own."""
    own = (block[name] for block in text["per_layer_config"].values() if name in block)
    return next(own, text[name])


# Functions that round activations to small floats, by operations that have no gradient in MLX.
ROUNDINGS = [("mlx_lm.models.deepseek_v41", f"_fake_quant_{kind}") for kind in ("fp8", "fp4")]
