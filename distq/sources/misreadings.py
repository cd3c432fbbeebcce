"""Settings that change a model's maths, that mlx-lm ignores, and that no other key can express.

`benchmarks/oracle` finds them by comparing the two libraries.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distq.errors import DistqError
from distq.sources.config import Config, as_transformers_reads, attribute
from distq.sources.loaders import loader_fields

# Where mlx-lm's model has no such key, it does what transformers' default does.
_SETTINGS = (
    *("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"),
    *("mamba_hidden_act", "rope_interleave", "clip_qkv", "scale_attn_weights"),
    *("scale_attn_by_inverse_layer_idx", "attn_logit_softcapping", "final_logit_softcapping"),
    *("layer_norm_epsilon", "use_bidirectional_attention", "no_rope_layer_interval"),
    *(
        "use_parallel_residual",
        "swiglu_limit",
        "swiglu_alpha",
        "attn_temperature_tuning",
        "norm_topk_prob",
    ),
)
# By type, the values that mlx-lm's model is fixed to, whether or not it has the key.
_FIXED: dict[str, Config] = {
    "falcon_h1": {"key_multiplier": 1.0, "attention_in_multiplier": 1.0},
    "deepseek_v4": {"hidden_act": "silu"},
    "glm": {"partial_rotary_factor": 1.0},
    "nemotron": {"hidden_act": "relu2"},
    "gemma4_text": {"hidden_activation": "gelu"},
    "llama4_text": {"rms_norm_eps": 1e-6},
    "mamba2": {"layer_norm_epsilon": 1e-5},
    "glm4_moe_lite": {"rms_norm_eps": 1e-6},  # transformers fixes that of the latent norms
    "recurrent_gemma": {"rope_theta": 10000.0, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5},
}
# By type, the only kinds of rotary scaling that it applies, although it has the key.
_SCALINGS = {
    **dict.fromkeys(("lfm2", "lfm2_moe", "granitemoehybrid", "mixtral", "qwen2_moe"), ()),
    **dict.fromkeys(("glm4_moe", "qwen3_moe", "qwen3_vl_moe_text", "solar_open"), ()),
    "deepseek_v2": ("yarn",),
    "deepseek_v4": ("yarn",),
    "mellum": ("yarn",),
    "minicpm3": ("longrope", "su"),
    "phi3": ("longrope", "su", "linear"),
}
_FAULTS = {
    "ernie4_5_moe": "mlx-lm leaves out the routers' e_score_correction_bias",
    "jamba": "mlx-lm makes the weights of a token's experts sum to 1, and transformers does not",
}
_NEGLIGIBLE = 2e-5
_LONG_ENOUGH = 2000  # tokens; published models with such windows are in wide use in mlx-lm


@dataclass(frozen=True)
class Misreading:
    """tolerable: it is slight, or shows only in long texts."""

    cause: str
    tolerable: bool = False


def check(name: str, config: Config, allowed: bool) -> list[str]:
    """Refuse a source that mlx-lm would misread, unless that is allowed. Returns what to say."""
    found = list(_find(config))
    if grave := [one.cause for one in found if not one.tolerable and not allowed]:
        raise DistqError(
            f"MLX's loaders would not run {name} as transformers does: {grave[0]}. No checkpoint "
            "can fix that. To quantize it as they read it, pass --allow-misreading."
        )
    return [f"The checkpoint will differ from the source: {one.cause}." for one in found]


def _find(config: Config) -> Iterator[Misreading]:
    fields, reference = loader_fields(config), as_transformers_reads(config)
    if not fields or reference is None or config.get("model_file"):
        return
    text, kind = config.get("text_config") or config, reference.model_type
    saved = "transformers_version" in config
    defaults = as_transformers_reads({"model_type": kind})
    fixed = {key: attribute(defaults, key) for key in _SETTINGS if key not in fields}
    fixed = {key: value for key, value in fixed.items() if hasattr(defaults, key)}
    for key, assumed in (fixed | _FIXED.get(kind, {}) if saved else fixed).items():
        value = attribute(reference, key) if key in _SETTINGS else text.get(key)
        # Attention that goes both ways for "vision" concerns only images, which mlx-lm never has.
        if key in text and not _alike(value, assumed) and value != "vision":
            yield Misreading(f"{key} is {value}, and mlx-lm acts as if it were {assumed}")
    if saved and kind in _FAULTS and text.get("num_experts") != 1:
        yield Misreading(_FAULTS[kind])
    if kind == "minicpm3" and text.get("tie_word_embeddings") and reference.logits_scaling != 1:
        yield Misreading("mlx-lm leaves out dim_model_base where the head is tied")
    if kind == "step3p5" and reference.query_pre_attn_scalar != reference.head_dim:
        yield Misreading("its query_pre_attn_scalar is not its head_dim, as mlx-lm takes it to be")
    yield from _of_rope(kind, text, fields)
    if (saved or "sliding_window" not in fields) and "sliding_window_size" not in fields:
        yield from _of_windows(text, reference, fields)


def _alike(value: object, assumed: object) -> bool:
    if isinstance(value, str) and isinstance(assumed, str):  # forms of GELU differ by under 0.001
        return (
            len({name.partition("_")[0].replace("swish", "silu") for name in (value, assumed)}) == 1
        )
    if isinstance(value, float) and isinstance(assumed, float):
        return abs(value - assumed) < _NEGLIGIBLE
    return value == assumed or value is None or not (value or assumed)


def _of_rope(kind: str, text: Config, fields: dict[str, object]) -> Iterator[Misreading]:
    by_kind = text.get("rope_parameters") or {}
    scaling = text.get("rope_scaling") or by_kind.get("full_attention") or {}
    named = scaling.get("rope_type") or scaling.get("type") or "default"
    reads = {"rope_scaling", "rope_parameters"} & fields.keys()
    if named not in ("default", "mrope") and not (reads and named in _SCALINGS.get(kind, [named])):
        yield Misreading(f"its rope_scaling is {named}, which mlx-lm ignores for this type")
    if named == "yarn" and scaling.get("truncate") is False:
        yield Misreading("mlx-lm ignores truncate in its rope_scaling, which matters little", True)
    usual = 0.1 * math.log(scaling.get("factor") or 1) * (kind != "deepseek_v4") + 1
    if (main := by_kind.get("main")) and (
        main["rope_type"] != "default"
        or int(main["partial_rotary_factor"] * text["head_dim"]) != text["qk_rope_head_dim"]
    ):
        yield Misreading("mlx-vlm ignores the rope_parameters of its main attention")
    if named == "yarn" and not _alike(scaling.get("attention_factor"), usual):
        yield Misreading("mlx-lm ignores attention_factor in its rope_scaling")
    if (local := by_kind.get("sliding_attention")) and "rope_parameters" not in fields:
        theta = local.get("rope_theta")
        is_read = bool({"rope_local_base_freq", "swa_rope_theta"} & fields.keys())
        is_read |= isinstance(text.get("rope_theta"), list)  # one for each block
        moves = not is_read and theta != text.get("rope_theta")
        if moves or local.get("rope_type", "default") != "default":
            yield Misreading("mlx-lm ignores the rope_parameters of its sliding-window blocks")


def _of_windows(text: Config, reference: Any, fields: dict[str, object]) -> Iterator[Misreading]:
    # Of the types that have no list of kinds in transformers, all blocks slide or none does.
    known = vars(type(reference)())
    own, window = (
        attribute(reference, k) if k in known else None for k in ("layer_types", "sliding_window")
    )
    kinds = own if isinstance(own, list) else ["sliding_attention"]
    if (
        not isinstance(window, int)
        or "sliding_attention" not in kinds
        or "sliding_window" not in text
    ):
        return
    period = text.get("sliding_window_pattern")
    is_ignored = "sliding_window" not in fields or (
        "layer_types" in fields and not text.get("layer_types")
    )
    if (
        "layer_types" not in fields
        and "sliding_window_pattern" in fields
        and isinstance(period, int)
    ):
        periodic = ["full" if (i + 1) % period == 0 else "sliding" for i in range(len(kinds))]
        if own and [kind.partition("_")[0] for kind in kinds] != periodic:
            yield Misreading("its layer_types do not repeat regularly, as mlx-lm takes them to")
    elif is_ignored and window < text.get("max_position_embeddings", 2**32):
        cause = f"mlx-lm ignores its sliding_window, so it agrees only up to {window:,} tokens"
        yield Misreading(cause, window >= _LONG_ENOUGH)
