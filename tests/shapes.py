"""The sizes of models that people have, from their published configs. MLX is lazy, so they cost
nothing until they are evaluated."""

import functools
from pathlib import Path

from distq.backend import device
from distq.cluster import Cluster
from distq.events import ignore
from distq.plan import text
from distq.plan.planning import make_plan
from distq.settings import QuantizeSettings
from distq.sources.folder import ModelFolder
from distq.tracing.model import TracedModel


def _dense(kind, depth, width, mlp, heads, key_heads, vocabulary, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": depth,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    } | more


def _qwen_experts(depth, width, mlp, heads, expert):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert}
    experts |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    return _dense("qwen3_moe", depth, width, mlp, heads, 4, 151936, **experts)


_GATED_DELTA = {"linear_num_value_heads": 48, "linear_num_key_heads": 16, "head_dim": 256}
_GATED_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_GEMMA = {"sliding_window": 1024, "query_pre_attn_scalar": 168, "tie_word_embeddings": True}
_GPT_OSS = {"num_local_experts": 128, "num_experts_per_tok": 4, "head_dim": 64}
_DEEPSEEK = {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
_DEEPSEEK |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 3, "n_group": 8}
_DEEPSEEK |= {"topk_group": 4, "q_lora_rank": 1536, "kv_lora_rank": 512}
_QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
_QWEN_VL = {
    "vision_config": _QWEN_TOWER | {"out_hidden_size": 3584},
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}

# By name: billions of weights in the language model, and the config.
SHAPES = {
    "Llama-3-8B": (8.0, _dense("llama", 32, 4096, 14336, 32, 8, 128256)),
    "Llama-3-70B": (70.6, _dense("llama", 80, 8192, 28672, 64, 8, 128256)),
    "Qwen3-8B": (8.2, _dense("qwen3", 36, 4096, 12288, 32, 8, 151936)),
    "Qwen3-32B": (32.8, _dense("qwen3", 64, 5120, 25600, 64, 8, 151936)),
    "Qwen3-30B-A3B": (30.5, _qwen_experts(48, 2048, 6144, 32, 768)),
    "Qwen3-235B-A22B": (235, _qwen_experts(94, 4096, 12288, 64, 1536)),
    "Qwen3.5-27B": (
        26.9,
        {
            "model_type": "qwen3_5",
            "text_config": _dense("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, **_GATED_DELTA),
        },
    ),
    "Gemma-3-27B": (27.0, _dense("gemma3_text", 62, 5376, 21504, 32, 16, 262208, **_GEMMA)),
    "gpt-oss-120b": (116.8, _dense("gpt_oss", 36, 2880, 2880, 64, 8, 201088, **_GPT_OSS)),
    "DeepSeek-V3": (671, _dense("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, **_DEEPSEEK)),
    "Qwen2.5-VL-7B": (7.6, _dense("qwen2_5_vl", 28, 3584, 18944, 28, 4, 152064, **_QWEN_VL)),
}


@functools.cache
def traced(name):
    config = SHAPES[name][1]
    folder = ModelFolder(name, None, Path(), config, keeps_vision="vision_config" in config)
    return TracedModel(folder, False, Cluster())


def planned(name, memory, report=ignore, **flags):
    with device.limited(memory):
        settings = text.resolved(QuantizeSettings(model=name, **flags), traced(name))
        return make_plan(settings, traced(name), report, None, 1)
