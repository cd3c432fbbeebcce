"""What the shared sizes cannot say about a type: mostly which block is of which kind."""

from typing import Any

from benchmarks.sweep.sizes import FULL, LINEAR, SLIDING

_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_ROPE_BY_KIND = {"rope_parameters": {SLIDING: _ROPE, FULL: _ROPE}}
_MISTRAL_ROPE = {
    "rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
}
_CONVOLUTION_FIRST = {"layer_types": ["conv", FULL]}
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
_NO_EXPERTS = {"num_experts": 0, "num_experts_per_tok": 0}

# A wrapper's text_config is that of another type. Its overrides apply inside text_config.
TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "prism_hadamard_qwen35": "qwen3_5",
    "qwen2_vl": "qwen2",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

# What a wrapper needs beside its text_config.
OUTSIDE_TEXT: dict[str, dict[str, Any]] = {
    "muse_spark": {"audio_config": {"out_hidden_size": 64}},  # transformers checks it
    "prism_hadamard_qwen35": {
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [
            {"path": f"model.layers.{i}.mlp.down_proj", "embedding": False}
            | {"dtype": "float16", "block": 0}
            for i in range(2)
        ],
    },
}

OVERRIDES: dict[str, dict[str, Any]] = {
    "afm7": {"num_layers": 3, "num_kv_reuse_layers": 2, "hidden_dim_scale_factor": 2.0},
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2},
    "bailing_hybrid": {"moe_router_enable_expert_bias": True},
    "bailing_moe": {"moe_router_enable_expert_bias": True},
    "bailing_moe_v3": {"head_dim": 32},
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10_000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
    },
    "deepseek_v41": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "o_groups": 2,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 3,
        "compress_ratios": [0, 2, 2, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1, 3],
        "candidate_source_layer_id": 1,
        "candidate_topk_blocks": 3,
        "candidate_block_size": 4,
    },
    "ernie4_5_moe": {"moe_use_aux_free": True},
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": [SLIDING, FULL]},
    "exaone_moe": {"is_moe_layer": [False, True]},
    "falcon_h1": {"lm_head_multiplier": 0.7, "embedding_multiplier": 1.5, "mamba_rms_norm": True},
    "gear": {
        "num_hidden_layers": 3,
        "layer_types": ["conv_mixer", SLIDING, FULL],
        # transformers rejects that first kind, so the tokenizer gets a config of its own.
        "configuration_files": ["config.5.0.0.json"],
    },
    "gemma3n": _SHARED_KV
    | {
        "intermediate_size": [128] * 4,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
    },
    "gemma4": {"enable_moe_block": False, "attention_k_eq_v": False},
    "gemma4_text": _SHARED_KV
    | {
        "global_head_dim": 32,
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gpt2": {"num_key_value_heads": None},
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_neox": {"num_key_value_heads": None},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    "hunyuan": {
        "use_cla": True,
        "cla_share_factor": 2,
        "use_mixed_mlp_moe": True,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0},
    },
    "jamba": {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
    },
    "kimi_k3": {
        "num_hidden_layers": 3,
        "attn_res_block_size": 2,
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 32,
        "latent_moe_use_norm": True,
    },
    "lfm2": _CONVOLUTION_FIRST
    | {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLUTION_FIRST,
    "lille-130m": {"n_embd": 96, "n_head": 6},  # its MLP is 8/3 as wide
    "llama4": {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "longcat_flash": {"attention_method": "MLA", "zero_expert_type": "identity"},
    "longcat_flash_ngram": {
        "ngram_vocab_size_ratio": 2,
        "emb_neighbor_num": 3,
        "emb_split_num": 1,
    },
    "mamba2": {"head_dim": 32, "time_step_limit": [0.0, 100.0]},
    "mellum": _ROPE_BY_KIND,
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 128}},
    "minimax_m3_vl": {
        "layer_types": None,
        "moe_layer_freq": [0, 1],
        "sparse_attention_freq": [0, 1],
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "ministral3": _MISTRAL_ROPE,
    "mistral4": _MISTRAL_ROPE | {"head_dim": None},
    "muse_glimmer": {"output_multiplier": 1.0},
    "muse_spark": {"num_shared_experts": 0, "moe_hidden_size": 32, "layer_rope_theta": [1e4, 0]},
    "nanbeige": {"num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "num_hidden_layers": 4,
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}},
            {"attention": {"no_op": True}, "ffn": {"replace_with_linear": True}},
            {"attention": {"no_op": True}, "ffn": {"no_op": True}},
            {"attention": {"replace_with_linear": True}, "ffn": {"no_op": True}},
        ],
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "hybrid_override_pattern": "M-*E",
        "moe_latent_size": 32,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
    },
    "olmo_hybrid": {"layer_types": [LINEAR, FULL], "linear_allow_neg_eigval": True},
    "openelm": {"num_query_heads": [2, 4], "num_kv_heads": [1, 2], "ffn_multipliers": [1.0, 2.0]},
    "phi3small": {
        "vocab_size": 100_352,  # it writes to fixed token ids, and past the end of fewer logits
        "dense_attention_every_n_layers": 2,
        "gegelu_limit": 20.0,
        "blocksparse_block_size": 32,
        "mup_width_multiplier": 1.5,
        "mup_embedding_multiplier": 1.5,
    },
    "plamo": {"n_shared_head": 2},
    "plamo2": {"hidden_size_per_head": 32},
    "qwen": {"num_key_value_heads": None},
    "qwen3": {"rope_theta": 10_000.0},
    "qwen3_5": _NO_EXPERTS,
    "qwen3_5_moe": {"num_experts": 4, "num_experts_per_tok": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "rwkv7": {"head_dim": 32},
    "spark2_5": _ROPE_BY_KIND,
    "step3p5": {"moe_layers_enum": "1"},
}
