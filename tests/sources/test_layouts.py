"""Sources as makers and trainers save them, beyond transformers' usual files."""

import base64
import json
import shutil
import sys

import mlx.core as mx
import pytest
from mlx_lm import load
from transformers import Qwen2_5_VLConfig

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.settings import QuantizeSettings
from distq.sources.loading import build
from distq.sources.locating import locate, locate_source
from distq.sources.tokenizer import load_tokenizer
from distq.tracing.model import TracedModel
from tests import ranks, tiny
from tests.sources.saving import arrays_of, assert_same, opened, release

MISTRALS_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{
        f"mlp.{name}_proj": f"feed_forward.w{i + 1}"
        for i, name in enumerate(("gate", "down", "up"))
    },
}


def test_the_index_says_which_of_two_copies_holds_on_every_rank(llama, text_file, tmp_path):
    arrays, name = arrays_of(llama), "model.layers.1.mlp.up_proj.weight"
    shards = {"a.safetensors": arrays, "b.safetensors": {name: 0 * arrays[name]}}
    shards["b.safetensors"]["lm_head.weight"] = arrays["lm_head.weight"]
    folder = release(llama, tmp_path / "source", shards)
    places = dict.fromkeys(arrays, "a.safetensors") | {"lm_head.weight": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(opened(locate(str(folder))), arrays)
    job = tiny.job(folder, tmp_path / "far", text_file)
    done = ranks.run(2, "-m", "tests.cluster.far_job", "-", *job, "--preset", "nearest")
    assert done.returncode == 0, done.stderr


def test_mistrals_own_format_becomes_a_model_that_mlx_lm_loads(llama, quantize, tmp_path):
    released, folder = {}, tmp_path / "source"
    folder.mkdir()
    for name, array in arrays_of(llama).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = array.reshape(-1, 2, 16, 128).swapaxes(1, 2).reshape(array.shape)
        for ours, theirs in MISTRALS_NAMES.items():
            name = name.replace(ours, theirs)
        released[name] = array
    mx.save_safetensors(str(folder / "consolidated.safetensors"), released)
    sizes = {"dim": 128, "n_layers": 2, "hidden_dim": 256, "n_heads": 4, "n_kv_heads": 2}
    rest = {"norm_eps": 1e-5, "vocab_size": tiny.VOCABULARY, "rope_theta": 1e4, "head_dim": 32}
    (folder / "params.json").write_text(json.dumps(sizes | rest))
    tokens = [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)]
    special = [{"rank": i, "token_str": s} for i, s in enumerate(["<unk>", "<s>", "</s>"])]
    settings = {"pattern": r"\S+|\s+", "default_vocab_size": 259, "default_num_special_tokens": 3}
    tekken = {"config": settings | {"version": "v7"}, "vocab": tokens, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(tekken))

    assert_same(opened(locate(str(folder))), arrays_of(llama))
    tokenizer = load(str(quantize(folder, "--preset", "nearest")[0]))[1]
    assert (tokenizer.encode("ab"), tokenizer.eos_token_id) == ([1, 100, 101], 2)


def test_pickles_are_read_by_pytorch_as_tensors_only(llama, tmp_path):
    torch = pytest.importorskip("torch")
    folder = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("model.*"))
    tensors = {
        n: torch.tensor(a.tolist(), dtype=torch.bfloat16) for n, a in arrays_of(llama).items()
    }
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same(opened(locate(str(folder))), arrays_of(llama))
    torch.save(tensors | {"code": sys.exit}, folder / "pytorch_model.bin")
    with pytest.raises(DistqError, match="as plain tensors"):
        opened(locate(str(folder)))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_a_processor_has_reaches_the_checkpoint(
    llama, quantize, tmp_path, file
):
    folder = shutil.copytree(llama, tmp_path / "source")
    (folder / file).write_text(json.dumps({"chat_template": "[{{ messages[0].content }}]"}))
    out, chat = quantize(folder, "--preset", "nearest")[0], [{"role": "user", "content": "dame"}]
    for tokenizer in (load_tokenizer(locate(str(folder)), False), load(str(out))[1]):
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "[dame]"


@pytest.mark.parametrize("saved", ["alone", "with its settings outside"])
def test_a_vision_models_language_model_is_found_however_it_is_saved(tmp_path, saved):
    text = tiny.CONFIGS["llama"] | {"vocab_size": tiny.VOCABULARY, "head_dim": 32}
    config = text | {"model_type": "qwen3_vl_text"}
    if saved != "alone":
        del config["tie_word_embeddings"]
        config = {"model_type": "qwen3_vl", "text_config": config, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = locate_source(QuantizeSettings(model=str(tmp_path)), needs_weights=False)
    assert (folder.config["model_type"], folder.loader) == ("qwen3_vl", "mlx-lm")
    assert build(folder, None).language_model.lm_head.weight.shape == (tiny.VOCABULARY, 128)


def test_settings_that_transformers_5_nests_are_also_where_mlx_vlm_reads_them(tmp_path):
    pytest.importorskip("mlx_vlm")
    text = {key: value for key, value in tiny.CONFIGS["llama"].items() if key != "rope_theta"}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128}
    text |= {"rope_parameters": rope, "vocab_size": tiny.VOCABULARY}
    Qwen2_5_VLConfig(text_config=text, vision_config=tower).save_pretrained(tmp_path)
    folder = locate_source(QuantizeSettings(model=str(tmp_path)), needs_weights=False)
    assert TracedModel(folder, False, Cluster()).files.tower, folder.remarks
