"""Tiny values for transformers' config fields, away from their defaults. No matrix is square."""

VOCABULARY, LENGTH = 384, 40
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _by_field(*rows):
    return {name: value for value, names in rows for name in names.split()}


# For the fields that a type has.
TEXT = _by_field(
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (4, "num_hidden_layers n_layer n_layers num_layers"),
    (96, "hidden_size n_embd d_model"),
    (160, "intermediate_size n_inner ffn_hidden_size intermediate_size_mlp block_ff_dim"),
    (160, "dense_intermediate_size"),
    (256, "max_position_embeddings n_positions max_seq_len"),
    (4, "num_attention_heads n_head n_heads"),
    (2, "num_key_value_heads"),
    (16, "head_dim v_head_dim"),
    (0, "pad_token_id bos_token_id"),
    (1, "eos_token_id"),
    (0.02, "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon"),
    (12, "sliding_window attention_chunk_size attention_window_size"),
    (2, "sliding_window_pattern no_rope_layer_interval full_attention_interval max_window_layers"),
    (10, "query_pre_attn_scalar"),
    (0.8, "logit_scale logits_scaling residual_multiplier"),
    (0.3, "attention_multiplier"),
    (1.5, "embedding_multiplier routed_scaling_factor"),
    (64, "q_lora_rank"),
    (32, "kv_lora_rank qk_nope_head_dim index_head_dim"),
    (8, "qk_rope_head_dim"),
    (2, "index_n_heads"),
    (256, "index_topk"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token"),
    (1, "first_k_dense_replace num_dense_layers moe_layer_start_index n_group topk_group"),
    (32, "moe_intermediate_size expert_ffn_hidden_size"),
    (64, "shared_intermediate_size shared_expert_intermediate_size"),
    (64, "moe_shared_expert_intermediate_size"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads"),
    (32, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    (6, "mamba_n_heads mamba_num_heads"),
    (16, "state_size ssm_state_size mamba_d_state mamba_chunk_size chunk_size"),
    (1, "n_groups mamba_n_groups"),
    (32, "hidden_size_per_layer_input laurel_rank"),
)
TOWER = _by_field(
    (1, "num_hidden_layers depth conf_num_hidden_layers"),
    (32, "hidden_size embed_dim intermediate_size"),
    (2, "num_attention_heads num_heads num_key_value_heads"),
    (16, "head_dim"),
    (96, "out_hidden_size"),
    ([0], "deepstack_visual_indexes fullatt_block_indexes"),
)
ROPE_THETA = 300.0

_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
_HALF_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}}
_YARN = {
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 0.7}
}
_YARN["rope_parameters"]["original_max_position_embeddings"] = 64
_FACTORS = dict.fromkeys(("short_factor", "long_factor"), (1.0, 2.0, 3.0, 5.0))
_LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 256}
_LONGROPE |= {key: list(factors) for key, factors in _FACTORS.items()}
_NO_WINDOW = {"sliding_window": 256}  # mlx-lm has none for these; a shorter one is tried as a case
_CONVOLUTIONS = {"layer_types": ["conv", FULL] * 2}
_MAMBA = {"layer_types": ["mamba", "attention"] * 2}

# None leaves a field at its default.
OVERRIDES = {
    "deepseek_v2": _LATENT | _YARN,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "glm4_moe_lite": _LATENT | {"rms_norm_eps": 1e-5},
    "glm_moe_dsa": _LATENT,
    "minicpm3": _LATENT | {"v_head_dim": 24, "rope_parameters": _LONGROPE, "dim_model_base": 96},
    "mistral4": _LATENT,
    "youtu_llm": _LATENT,
    "longcat_flash": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "num_layers": 2,
        "zero_expert_num": 2,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": ROPE_THETA},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 6, "moe_top_k": 2},
    },
    "falcon_h1": {"mamba_d_ssm": 192},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 2},
    "gemma4_text": {"global_head_dim": 32, "layer_types": [SLIDING, FULL] * 2},
    "granitemoehybrid": _MAMBA,
    "bailing_hybrid": _LATENT,
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 32, "o_groups": 2, "o_lora_rank": 32},
    "minimax_m3_vl_text": {"rotary_dim": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_experts_per_tok": 3},
    "step3p5": {"query_pre_attn_scalar": None, "share_expert_dim": 32}
    | {"layer_types": [FULL, SLIDING] * 2, "num_sliding_attention_heads": 6},
    "dots1": {"n_shared_experts": 1, "max_window_layers": 4},
    "gptj": {"rotary_dim": 8, "n_inner": None},
    "gpt2": {"n_inner": None},
    "gpt_neox": {"intermediate_size": 384},
    "glm": {"partial_rotary_factor": 1.0},
    "cohere2": {"head_dim": 24},
    "exaone": {"head_dim": 24},
    "mixtral": {"head_dim": None} | _NO_WINDOW,
    "gemma3_text": {"layer_types": [SLIDING, FULL] * 2},
    "olmo3": {"rope_theta": ROPE_THETA},
    **dict.fromkeys(("gemma2", "mistral", "ministral3", "phi3", "starcoder2"), _NO_WINDOW),
    "helium": {"head_dim": 24},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLUTIONS | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLUTIONS,
    "llama4_text": {"num_experts_per_tok": 1, "no_rope_layer_interval": 4, "rms_norm_eps": None},
    "mamba": {"intermediate_size": None, "layer_norm_epsilon": None},
    "falcon_mamba": {"intermediate_size": None, "layer_norm_epsilon": None},
    "mamba2": {"num_heads": 12, "intermediate_size": None, "layer_norm_epsilon": None},
    "qwen2_vl_text": _MROPE | {"hidden_size": 64},
    "qwen2_5_vl_text": _MROPE | {"hidden_size": 64},
    "qwen3_vl_text": _MROPE,
    "qwen3_vl_moe_text": _MROPE | _NO_WINDOW,
    "nemotron_h": {"sliding_window": None},
    "internlm3": {"head_dim": 24},
    "qwen3_5_text": _HALF_MROPE,
    "qwen3_5_moe_text": _HALF_MROPE,
    "recurrent_gemma": {
        "lru_width": 96,
        "num_key_value_heads": 1,
        "head_dim": None,
        "rope_theta": 1e4,
        "rms_norm_eps": None,
    },
}

# Releases that differ from their type's defaults: by name, the type and its text's fields.
VARIANTS = {
    "deepseek_v4-yarn": (
        "deepseek_v4",
        {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 16}},
    ),
    "glm_moe_dsa-shared": (
        "glm_moe_dsa",
        {"indexer_types": ["full", "shared"] * 2, "index_topk": 30, "index_n_heads": 32},
    ),
    "gemma4-experts": (
        "gemma4",
        {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"use_bidirectional_attention": "vision", "top_k_experts": 4},
    ),
}
OUTSIDE = {"kimi_k25": {"tie_word_embeddings": False}}  # as it is released; mlx-lm never ties it
