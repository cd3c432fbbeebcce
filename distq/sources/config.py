"""A source's config, with the keys under which MLX's loaders find what transformers reads in it.

mlx-lm takes a default for any key that it does not find, without a word. A source and a checkpoint
that are both misread agree with each other, so no score would show it.
"""

import contextlib
import copy
import dataclasses
import importlib
import inspect
import json
from collections.abc import Callable
from typing import Any

import transformers
from mlx_lm.utils import MODEL_REMAPPING

Config = dict[str, Any]

# Names for one setting. The first that a config has gives the others that the loader wants.
_SYNONYMS = (
    ("num_local_experts", "num_experts", "n_routed_experts"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
    ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
    ("n_positions", "n_ctx"),
)
_VOCABULARY_OUTSIDE = ("gemma3", "gemma4", "gemma4_unified")
_MAMBA_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}
# By type, what mlx-lm requires and transformers no longer writes.
_IMPLIED: dict[str, Callable[[Config], Config]] = {
    "apertus": lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "exaone4": lambda c: {
        "sliding_window_pattern": "".join("GL"["sliding" in kind] for kind in c["layer_types"])
    },
    "exaone_moe": lambda c: {"is_moe_layer": [kind == "sparse" for kind in c["mlp_layer_types"]]},
    "gemma4_text": lambda c: {"global_head_dim": _by_block(c, "head_dim")},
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


def translated(raw: Config) -> Config:
    """No key is taken away, so transformers still reads the result."""
    config = copy.deepcopy(raw)
    text = config.get("text_config") or config
    wanted, reference = loader_fields(raw), as_transformers_reads(raw)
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
    return config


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
    for name, value in _IMPLIED.get(text.get("model_type", ""), lambda _: {})(text).items():
        if name in ("layer_types", "sliding_window_pattern") or text.get(name) is None:
            text[name] = value


def loader_fields(config: Config) -> dict[str, object]:
    """The keys that mlx-lm reads for the language model, with its defaults."""
    try:
        kind = MODEL_REMAPPING.get(config["model_type"], config["model_type"])
        with contextlib.redirect_stdout(None):  # one prints and exits for want of a package
            module = importlib.import_module(f"mlx_lm.models.{kind}")
        kinds = [module.ModelArgs]
    except (ImportError, AttributeError, SystemExit):
        return {}
    if "text_config" in module.ModelArgs.__dataclass_fields__:
        used = {inspect.getmodule(member) for member in vars(module).values()}
        inner = sorted((m for m in used if m and "mlx_lm.models" in m.__name__), key=str)
        members = (member for one in inner for member in vars(one).values())
        kinds = [k for k in members if isinstance(k, type) and dataclasses.is_dataclass(k)]
    fields = (field for kind in kinds for field in dataclasses.fields(kind))
    return {f.name: f.default for f in fields if f.name not in ("model_type", "text_config")}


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
        return kind.from_dict(untagged).get_text_config()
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


def _by_block(text: Config, name: str) -> object:
    """The value of the blocks that have one of their own."""
    own = (block[name] for block in text["per_layer_config"].values() if name in block)
    return next(own, text[name])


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
