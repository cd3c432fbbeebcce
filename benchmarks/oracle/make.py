"""Save a tiny random model of each type with transformers, and its logits. Needs PyTorch, not MLX.

Each type's folder holds the model as `save_pretrained` writes it, the same model in transformers'
own layout and under the older keys, and a config for each setting whose change moves the logits.
"""

import contextlib
import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.oracle import sizes

TOKENS = np.random.default_rng(0).integers(4, 256, (2, sizes.LENGTH))
_MOST_WEIGHTS = 30_000_000
_WHERE_UNSET = {"clip_qkv": 0.5, "sliding_window": 12, "attn_logit_softcapping": 1.0}
_WHERE_UNSET |= {"final_logit_softcapping": 2.0}
_ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "partial": {"partial_rotary_factor": 0.5},
}
_NO_EFFECT = (
    "drop",
    "init",
    "loss",
    "jitter",
    "output_",
    "return_",
    "use_cache",
    "time_step_",
    "tie_",
)


def fields_of(kind, values):
    known = kind().to_dict()
    given = {name: value for name, value in values.items() if name in known}
    given |= sizes.OVERRIDES.get(kind.model_type, {}) if values is sizes.TEXT else {}
    return copy.deepcopy({name: value for name, value in given.items() if value is not None})


def tiny_config(name):
    model_type, changes = sizes.VARIANTS.get(name, (name, {}))
    kind = CONFIG_MAPPING[model_type]
    if "text_config" not in kind.sub_configs:
        config = kind(**fields_of(kind, sizes.TEXT) | changes)
    else:
        parts = {}
        for name in kind.sub_configs:
            if (part := getattr(kind(), name)) is not None:
                values = sizes.TEXT if name == "text_config" else sizes.TOWER
                parts[name] = fields_of(type(part), values) | {"model_type": part.model_type}
                parts[name] |= changes if name == "text_config" else {}
        config = kind(**parts, **sizes.OUTSIDE.get(model_type, {}))
    fixed = sizes.OVERRIDES.get(config.get_text_config().model_type, {}).get("rope_theta")
    for number, rope in enumerate(ropes_of(config)):
        rope["rope_theta"] = fixed or sizes.ROPE_THETA / (1 + 9 * number)
    return config


def ropes_of(config):
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [one for one in rope.values() if isinstance(one, dict)] or [rope] * bool(rope)


def build(config, device="cpu"):
    auto = (
        AutoModelForImageTextToText if "text_config" in config.sub_configs else AutoModelForCausalLM
    )
    with torch.device(device):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return auto.from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()


def randomise(model):
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape)
        if not weight.is_floating_point():
            continue
        if weight.ndim > 1 and "A_log" not in name and "norm" not in name:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
        elif weight.ndim:
            weight += (0.1 if name.endswith("bias") else 0.2) * noise


def log_probs(model):
    logits = model(input_ids=torch.tensor(TOKENS), use_cache=False).logits
    return torch.log_softmax(logits.float(), -1).numpy()


def variants(config):
    """By name, the config with one setting changed."""
    for name, value in config.get_text_config().to_dict().items():
        if name.startswith("_") or any(word in name for word in _NO_EFFECT):
            continue
        if isinstance(value, bool):
            other = not value
        elif isinstance(value, float):
            other = (
                0.5
                if not value
                else 2.0
                if "cap" in name or "limit" in name
                else max(3 * value, 0.05)
            )
        elif isinstance(value, str) and "act" in name:
            other = "relu"
        elif value is None and name in _WHERE_UNSET:
            other = _WHERE_UNSET[name]
        elif name in ("sliding_window", "n_group", "num_experts_per_tok") and value:
            other = value + 1 if value < sizes.LENGTH else 12
        else:
            continue
        changed = copy.deepcopy(config)
        with contextlib.suppress(Exception):  # a config may validate its fields
            setattr(changed.get_text_config(), name, other)
        yield name, changed
    for name, change in _ROPES.items() if ropes_of(config) else ():
        changed = copy.deepcopy(config)
        for rope in ropes_of(changed):
            rope.update(change)
        yield f"rope {name}", changed


def with_older_keys(saved):
    """As transformers 4 wrote rotary settings, where it had one set of them."""
    saved = copy.deepcopy(saved)
    text = saved.get("text_config", saved)
    if "rope_theta" in (rope := text.get("rope_parameters") or {}):
        del text["rope_parameters"]
        text |= {
            key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope
        }
        if saved["model_type"] == "gpt_neox":
            text |= {
                "rotary_emb_base": text["rope_theta"],
                "rotary_pct": text["partial_rotary_factor"],
            }
        text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    return saved


def save(model_type, folder):
    torch.manual_seed(0)
    config = tiny_config(model_type)
    if (count := build(config, "meta").num_parameters()) > _MOST_WEIGHTS:
        raise ValueError(f"its tiny config has {count:,} weights")
    randomise(model := build(config))
    expected = {"tokens": TOKENS, "saved": log_probs(model)}
    model.save_pretrained(folder / "saved")
    model.save_pretrained(folder / "fused", save_original_format=False)
    saved = json.loads((folder / "saved" / "config.json").read_text())
    configs = {}
    for name, changed in variants(config):
        try:
            other = build(changed := type(changed).from_dict(changed.to_dict()))
            other.load_state_dict(model.state_dict())
            found = log_probs(other)
        except Exception:  # other weights, or a combination that the type does not have
            continue
        if np.isfinite(found).all() and np.abs(found - expected["saved"]).mean() > 0.01:
            configs[name] = saved | json.loads(changed.to_json_string()) | {"dtype": "float32"}
            configs[name]["architectures"], expected[name] = saved["architectures"], found
    older = with_older_keys(saved)
    (folder / "config.json").write_text(json.dumps(older))
    reread = build(type(config).from_pretrained(folder))
    reread.load_state_dict(model.state_dict())
    if older != saved:
        configs["older keys"], expected["older keys"] = older, log_probs(reread)
    (folder / "configs.json").write_text(json.dumps(configs))
    np.savez(folder / "expected.npz", **expected)


def main(root, *types):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for model_type in types:
        shutil.rmtree(folder := Path(root, model_type), ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            save(model_type, folder)
        except Exception as error:
            (folder / "error.txt").write_text(reason := f"{type(error).__name__}: {error}")
            print(f"{model_type}: {' '.join(reason.split())[:200]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
