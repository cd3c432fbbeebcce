"""A source's config, with the keys under which MLX's loaders find what transformers reads in it.

mlx-lm takes a default for any key that it does not find, without a word. A source and a checkpoint
that are both misread agree with each other, so no score would show it.
"""

import contextlib
import copy
import dataclasses
import json
from typing import Any

import transformers

from distq.sources import exceptions
from distq.sources.loaders import Config as Config
from distq.sources.loaders import is_known, loader_fields, mlx_vlm_family, needs_mlx_vlm

# Names for one setting. The first that a config has gives the others that the loader wants.
_SYNONYMS = (
    ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    ("num_experts_per_tok", "moe_top_k"),
    ("num_key_value_heads", "num_attention_groups"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
    ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "layernorm_epsilon", "norm_eps"),
    ("n_positions", "n_ctx"),
)
# Settings of a language model that loaders look for at the top level of a config.
OUTER_KEYS = ("dtype", "torch_dtype", "quantization_config", "eos_token_id", "transformers_version")
_VOCABULARY_OUTSIDE = ("gemma3", "gemma4", "gemma4_unified")


def translated(raw: Config) -> Config:
    """No key is taken away, so transformers still reads the result."""
    config = _nested(copy.deepcopy(raw))
    text = config.get("text_config") or config
    wanted, reference = loader_fields(config), as_transformers_reads(config)
    if "tie_word_embeddings" in config:
        text.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    required = (name for name, default in wanted.items() if default is dataclasses.MISSING)
    text |= {name: config[name] for name in required if name in config and name not in text}
    # A config that transformers did not write is meant for MLX's defaults.
    effective = reference if "transformers_version" in raw else None
    if not (
        "rope_parameters" in wanted and "full_attention" in (text.get("rope_parameters") or {})
    ):
        _spell_out_rope(text, attribute(effective, "rope_parameters"))
    for names in _SYNONYMS:
        if given := [text[name] for name in names if text.get(name) is not None]:
            text |= {name: given[0] for name in names if name in wanted and text.get(name) is None}
    for name, default in wanted.items():
        is_renamed = getattr(reference, "attribute_map", {}).get(name) in text
        if text.get(name) is None and _may_add(reference, name):
            value = attribute(reference if is_renamed else effective, name)
            text |= {name: value} if value not in (None, default) else {}
    if effective is not None and wanted.get("rope_scaling") is dataclasses.MISSING:
        text.setdefault("rope_scaling", None)
    if effective is not None:
        with contextlib.suppress(KeyError, TypeError):  # the loader then names what is missing
            _add_implied(config, text, wanted)
        with contextlib.suppress(KeyError, TypeError):
            text |= exceptions.restated(text, effective)
    return config


def _nested(config: Config) -> Config:
    """A language model that was saved alone, as a model of the type that its loader knows."""
    kind = config["model_type"]
    if config.get("text_config") or not needs_mlx_vlm(config):
        return config
    outer = {key: config[key] for key in OUTER_KEYS if key in config}
    if kind.endswith("_text") and is_known(whole := kind.removesuffix("_text")):
        return outer | {"model_type": whole, "text_config": config}
    if mlx_vlm_family(kind) is None and mlx_vlm_family(whole := kind.removesuffix("_text")):
        return outer | {"model_type": whole, "text_config": config}
    arguments = getattr(getattr(mlx_vlm_family(kind), "ModelConfig", None), "__annotations__", {})
    text = {k: v for k, v in config.items() if k != "model_type" and not k.endswith("_config")}
    return config | {"text_config": text} if "text_config" in arguments else config


def as_mlx_vlm_reads(config: Config) -> Config:
    """With what transformers 5 has moved or renamed where mlx-vlm's older models expect it."""
    family, probe = mlx_vlm_family(config["model_type"]), copy.deepcopy(config)
    text, tower = config.get("text_config") or {}, config["vision_config"]
    with contextlib.suppress(Exception):  # it then shows when the model is built
        if tower["model_type"] == f"{family.VisionConfig.model_type}_vision":
            config = config | {
                "vision_config": tower | {"model_type": family.VisionConfig.model_type}
            }
    with contextlib.suppress(Exception):  # some replace the text's settings by the top level's
        family.ModelConfig.from_dict(probe)
    return config if text.keys() <= (probe.get("text_config") or {}).keys() else text | config


def with_vocabulary(config: Config, size: int) -> Config:
    inner = (
        {"text_config": text | {"vocab_size": size}} if (text := config.get("text_config")) else {}
    )
    return config | inner | ({"vocab_size": size} if "vocab_size" in config or not inner else {})


def untied(config: Config) -> Config:
    flag = {"tie_word_embeddings": False}
    inner = {"text_config": config["text_config"] | flag} if config.get("text_config") else {}
    return config | inner | flag


def _may_add(reference: Any, name: str) -> bool:
    """transformers refuses a config that sets what it computes. Its rope_scaling is an alias."""
    member = getattr(type(reference), name, None)
    return name != "rope_scaling" and not (isinstance(member, property) and member.fset is None)


def _add_implied(config: Config, text: Config, wanted: dict[str, object]) -> None:
    """What transformers' models take for granted, or keep at the other level of a config."""
    if text is not config:
        if "tie_word_embeddings" in config:
            text["tie_word_embeddings"] = config["tie_word_embeddings"]
        if config["model_type"] in _VOCABULARY_OUTSIDE and "vocab_size" in text:
            config.setdefault("vocab_size", text["vocab_size"])
    if wanted.get("head_dim") is not None and text.get("head_dim") is None:
        text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    kinds = text.get("layer_types") or []
    if "sliding_window_pattern" in wanted and "full_attention" in kinds:
        text.setdefault("sliding_window_pattern", kinds.index("full_attention") + 1)
    for name, value in exceptions.IMPLIED.get(text.get("model_type", ""), lambda _: {})(
        text
    ).items():
        if (
            name in ("layer_types", "sliding_window_pattern", "sliding_window_size")
            or text.get(name) is None
        ):
            text[name] = value


def as_transformers_reads(config: Config) -> Any:
    """The language model's config object. None for a type or a value that transformers refuses."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
        # Python's JSON has infinities of its own, which transformers saves in another way.
        untagged = json.loads(
            json.dumps(config),
            object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o,
        )
        found = kind.from_dict(untagged).get_text_config()
        return found if isinstance(found, transformers.PreTrainedConfig) else None
    except Exception:  # each config validates in its own way
        return None
    finally:
        transformers.logging.set_verbosity(level)


def attribute(reference: Any, name: str) -> object:
    """As JSON has it. None if there is no such value."""
    try:
        return json.loads(json.dumps(getattr(reference, name), allow_nan=False))
    except Exception:  # some are computed, or differ by block
        return None


def _spell_out_rope(text: Config, effective: Any) -> None:
    """transformers 5 keeps all rotary settings under one key, for each kind of block if need be."""
    rope = text.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    if "type" in rope and "rope_type" in rope:
        rope["type"] = rope["rope_type"]  # each library prefers another of the two
    rope = effective or rope
    if isinstance(local := rope.get("sliding_attention"), dict) and "rope_theta" in local:
        text["rope_local_base_freq"] = local["rope_theta"]
    rope = dict(rope.get("full_attention") or rope)
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type") or rope.get("type")
    if kind and (kind != "default" or "mrope_section" in rope) and not text.get("rope_scaling"):
        text["rope_scaling"] = rope | {"type": kind, "rope_type": kind}
