"""Tiny values for mlx-lm's config fields, by field name, whatever the model type."""

from tests.tiny import VOCABULARY

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _by_field(*rows: tuple[object, str]) -> dict[str, object]:
    return {name: value for value, names in rows for name in names.split()}


# These replace a type's defaults. Every width that a linear reads is a multiple of 32.
SIZES = _by_field(
    (VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input embedding_size"),
    (2, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    (64, "hidden_size hidden_dim d_model n_embd model_dim block_dim"),
    (128, "max_position_embeddings original_max_position_embeddings model_max_length"),
    (128, "n_ctx n_positions block_size"),
    (128, "intermediate_size intermediate_size_mlp dense_intermediate_size ff_intermediate_size"),
    (128, "ffn_hidden_size mlp_hidden_size n_inner block_ff_dim"),
    # Attention
    (4, "num_attention_heads num_heads n_head n_heads swa_num_attention_heads"),
    (2, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups swa_num_key_value_heads"),
    (16, "head_dim v_head_dim swa_head_dim swa_v_head_dim kv_channels hidden_size_per_head"),
    (16, "query_pre_attn_scalar"),
    (8, "rotary_dim"),
    (0.5, "partial_rotary_factor rotary_pct"),
    (8, "sliding_window sliding_window_size window_size attention_window_size loop_window_size"),
    (8, "attention_chunk_size"),
    (2, "sliding_window_pattern no_rope_layer_interval"),
    ([SLIDING, FULL], "layer_types"),
    (True, "use_qk_norm qk_norm qk_layernorm"),
    # Latent and sparse attention
    (32, "q_lora_rank kv_lora_rank qk_nope_head_dim o_lora_rank index_head_dim"),
    (16, "qk_rope_head_dim"),
    (8, "index_n_heads index_topk"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (1, "n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts"),
    (1, "first_k_dense_replace num_dense_layers moe_layer_start_index"),
    (1, "n_group topk_group decoder_sparse_step"),
    ([0], "mlp_only_layers"),
    (32, "moe_intermediate_size expert_ffn_hidden_size share_expert_dim shared_intermediate_size"),
    (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    # State spaces and linear attention
    (2, "full_attention_interval layer_group_size group_norm_size linear_num_key_heads"),
    (4, "linear_num_value_heads mamba_n_heads mamba_num_heads"),
    (32, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    (32, "state_size ssm_state_size mamba_d_state time_step_rank mamba_dt_rank"),
    (128, "mamba_d_ssm"),
    (2, "mamba_expand n_groups mamba_n_groups"),
    (4, "conv_kernel mamba_d_conv linear_conv_kernel_dim conv1d_width conv_L_cache"),
    (
        {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 32}
        | {"short_conv_kernel_size": 4},
        "linear_attn_config",
    ),
    # Per-layer embeddings and low-rank branches
    (32, "hidden_size_per_layer_input laurel_rank"),
    (32, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
)

# These fill only the fields that have no default, so that each type keeps its own habits.
FILLERS = _by_field(
    (1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    (1e-5, "post_norm_eps"),
    (10_000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    ({"rope_type": "default", "rope_theta": 10_000.0}, "rope_parameters"),
    (None, "rope_scaling"),
    (False, "tie_word_embeddings attention_bias mlp_bias use_bias mamba_proj_bias post_norm"),
    (True, "use_qkv_bias conv_bias use_conv_bias norm_topk_prob use_expert_bias"),
    (True, "mla_scale_q_lora mla_scale_kv_lora"),
    (30.0, "final_logit_softcapping logits_soft_cap"),
    (1.5, "routed_scaling_factor logits_scaling embedding_multiplier scale_emb scale_depth"),
    (0.25, "attention_multiplier"),
    (0.5, "residual_multiplier output_multiplier"),
    (32, "dim_model_base block_multiple_of ffn_dim_divisor"),
    (1, "moe_layer_freq zero_expert_num"),
    ("noaux_tc", "topk_method"),
    ("sigmoid", "scoring_func"),
)
