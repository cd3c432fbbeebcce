"""Each difference that `benchmarks/oracle` found between the two libraries, without PyTorch."""

import json

import mlx.core as mx
import numpy as np
import pytest
import transformers

from distq.errors import DistqError
from distq.sources import experts, misreadings
from distq.sources.config import as_transformers_reads, translated
from tests import stock, tiny
from tests.sources.saving import arrays_of, release

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"
EIGHT_BITS = ("--preset", "nearest", "--bits", 8)


def saved(kind, **settings):
    """As the installed transformers writes it."""
    return json.loads(transformers.CONFIG_MAPPING[kind](**settings).to_json_string())


def rope(theta=300.0, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | more}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", rope(), {"rope_theta": 300, "rope_scaling": None}),
        ("llama", rope(**LINEAR), {"rope_scaling": LINEAR | {"type": "linear"}}),
        ("phi", rope(partial_rotary_factor=0.25), {"partial_rotary_factor": 0.25}),
        ("gpt_neox", rope(partial_rotary_factor=0.5), {"rotary_emb_base": 300, "rotary_pct": 0.5}),
        ("qwen3_moe", {"num_experts": 6}, {"num_experts": 6, "head_dim": 64}),
        ("gpt2", {"n_positions": 99}, {"n_ctx": 99}),
        ("apertus", {}, {"qk_norm": True, "post_norm": False}),
        ("mamba2", {}, {"intermediate_size": 8192}),
        ("lfm2", {}, {"block_dim": 2560}),
        ("solar_open", {}, {"first_k_dense_replace": 0}),
        ("minimax_m2", {}, {"rotary_dim": 128}),
        ("glm_moe_dsa", {}, {"topk_method": "noaux_tc"}),
        ("exaone4", {"num_hidden_layers": 4}, {"sliding_window_pattern": "LLLG"}),
        ("exaone_moe", {"num_hidden_layers": 2}, {"is_moe_layer": [False, True]}),
        ("gemma4_text", {"global_head_dim": 48}, {"global_head_dim": 48}),
        ("granitemoehybrid", {"num_hidden_layers": 1}, {"layer_types": ["mamba"]}),
        (
            "gemma3_text",
            {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
            | {
                "rope_parameters": {
                    FULL: rope(7.0)["rope_parameters"],
                    SLIDING: rope(5.0)["rope_parameters"],
                }
            },
            {"rope_theta": 7, "rope_local_base_freq": 5, "sliding_window_pattern": 2},
        ),
    ],
)
def test_mlx_lm_finds_what_transformers_saved(kind, settings, expected):
    raw = saved(kind, **settings)
    config = translated(raw)
    assert {key: config.get(key) for key in expected} == expected
    assert raw.keys() <= config.keys() and as_transformers_reads(config) is not None


def test_a_wrapper_s_keys_reach_the_level_that_mlx_lm_reads():
    text = {"vocab_size": 99, "tie_word_embeddings": True}
    config = translated(saved("gemma3", text_config=text) | {"tie_word_embeddings": False})
    assert (config["vocab_size"], config["text_config"]["tie_word_embeddings"]) == (99, False)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("nemotron", {"hidden_act": "relu"}, "hidden_act"),
        ("gemma4_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("olmoe", {"clip_qkv": 0.5}, "clip_qkv"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
        ("mamba", {"layer_norm_epsilon": 0.02}, "layer_norm_epsilon"),
        ("mamba2", {"layer_norm_epsilon": 0.02}, "layer_norm_epsilon"),
        ("glm4_moe_lite", {"rms_norm_eps": 0.02}, "rms_norm_eps"),
        ("falcon_h1", {"key_multiplier": 0.4}, "key_multiplier"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("glm", {}, "partial_rotary_factor"),
        ("recurrent_gemma", rope(), "rope_theta"),
        ("recurrent_gemma", {"rms_norm_eps": 0.02}, "rms_norm_eps"),
        ("minicpm3", {"tie_word_embeddings": True}, "dim_model_base"),
        ("minicpm3", rope(**LINEAR) | {"tie_word_embeddings": False}, "rope_scaling"),
        ("mistral", {"sliding_window": 12}, "sliding_window"),
        ("gemma2", {"sliding_window": 12}, "sliding_window"),
        (
            "gemma3_text",
            {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]},
            "layer_types",
        ),
        ("jamba", {}, "experts"),
        ("ernie4_5_moe", {}, "e_score_correction_bias"),
        *(
            (kind, rope(**YARN), "rope_scaling")
            for kind in ("gemma", "qwen3_moe", "glm4_moe", "lfm2")
        ),
        ("deepseek_v2", rope(**LINEAR), "rope_scaling"),
        ("llama", rope(**YARN, attention_factor=2.0), "attention_factor"),
    ],
)
def test_what_mlx_lm_ignores_is_refused_by_name(kind, settings, named):
    config = translated(saved(kind, **settings))
    with pytest.raises(DistqError, match=f"{named}.*--allow-misreading"):
        misreadings.check(kind, config, allowed=False)
    assert named in " ".join(misreadings.check(kind, config, allowed=True))


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "qwen3_next",
        "qwen3_5",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "mistral",
        "mixtral",
        "phi3",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "deepseek_v3",
        "granite",
        "granitemoe",
        "glm4_moe",
        "llama4",
        "mamba2",
        "olmo3",
    ],
)
def test_the_usual_settings_of_a_type_are_accepted(kind):
    said = misreadings.check(kind, translated(saved(kind)), allowed=False)
    assert all("only up to" in one or "matters little" in one for one in said)


@pytest.mark.bytewise
def test_a_model_saved_again_gives_the_same_checkpoint(quantize, make_model, tmp_path):
    older = make_model(rope_theta=50.0, rope_scaling=LINEAR)
    config = json.loads((older / "config.json").read_text())
    source = release(older, tmp_path / "source", {"model.safetensors": arrays_of(older)})
    transformers.LlamaConfig.from_dict(config).save_pretrained(source)
    assert "rope_theta" not in json.loads((source / "config.json").read_text())
    ours, theirs = quantize(source, name="new")[0], quantize(older, name="old")[0]
    assert tiny.contents(ours)["model.safetensors"] == tiny.contents(theirs)["model.safetensors"]
    assert stock.kl(theirs, ours, np.arange(40)[None]) == 0


def test_the_flag_goes_past_a_refusal(distq, llama, text_file, tmp_path):
    source = release(
        llama, tmp_path / "m", {"model.safetensors": arrays_of(llama)}, hidden_act="relu"
    )
    job = [*tiny.job(source, tmp_path / "out", text_file), *EIGHT_BITS]
    assert distq(*job)[0] == distq(*job, "--dry-run")[0] == 1
    status, _, err = distq(*job, "--allow-misreading")
    assert (status, "hidden_act is relu" in err) == (0, True)


def test_a_stored_causal_mask_is_no_stray(distq, make_model, text_file, tmp_path):
    model = make_model("gpt_neox")
    arrays = arrays_of(model) | {
        "gpt_neox.layers.0.attention.bias": mx.ones((1, 1, 8, 8), mx.uint8)
    }
    source = release(model, tmp_path / "m", {"model.safetensors": arrays})
    status, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), *EIGHT_BITS)
    assert (status, "Left out" in err) == (0, False), err


def test_a_stored_head_holds_over_the_tied_flag_and_strays_are_named(
    distq, llama, text_file, tmp_path
):
    arrays = arrays_of(llama)
    source = release(llama, tmp_path / "m", {"model.safetensors": arrays}, tie_word_embeddings=True)
    status, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), *EIGHT_BITS)
    assert (status, "That head is used" in err, "Left out" in err) == (0, True, False)
    assert stock.kl(llama, tmp_path / "out", np.arange(40)[None]) < 0.02

    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    source = release(llama, tmp_path / "n", {"model.safetensors": arrays}, tie_word_embeddings=True)
    status, _, err = distq(*tiny.job(source, tmp_path / "tied", text_file), *EIGHT_BITS)
    assert (status, "1 tensors, under lm_head.weight" in err) == (0, True)


@pytest.mark.parametrize("layout", ["one by one", "fused", "fused, inputs first", "interleaved"])
@pytest.mark.parametrize("width", [6, 8, 4], ids=["no square", "square gate and up", "square down"])
def test_experts_in_each_layout(layout, width):
    random, at = np.random.default_rng(0), "model.layers.0."
    gate, up, down = (
        mx.array(random.random((3, *s), np.float32)) for s in [(4, width)] * 2 + [(width, 4)]
    )
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    stored = {"gate_up_proj": mx.concatenate([gate, up], 1), "down_proj": down}
    if layout == "interleaved":
        stored["gate_up_proj"] = mx.stack([gate, up], 2).flatten(1, 2)
    if layout != "fused":
        stored = {name: stack.swapaxes(1, 2) for name, stack in stored.items()}
    if layout == "interleaved":
        stored |= {"gate_up_proj_bias": mx.zeros((3, 8)), "down_proj_bias": mx.zeros((3, width))}
    if layout == "one by one":
        stored = {f"{e}.{name}.weight": s[e] for name, s in stacks.items() for e in range(3)}
    stored = {f"{at}mlp.experts.{name}": array for name, array in stored.items()}
    wanted = {f"{at}moe.switch.{name}.weight": stack for name, stack in stacks.items()}
    wanted[f"{at}moe.gate.weight"] = stored[f"{at}mlp.gate.weight"] = mx.ones((3, width))
    found = experts.restacked(stored, {name: array.shape for name, array in wanted.items()})
    assert all(mx.array_equal(found[name], array) for name, array in wanted.items())
