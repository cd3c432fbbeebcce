"""Tiny random models for the self-test, written as a release would be."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from distq.sources.config import Config
from distq.sources.folder import ModelFolder
from distq.sources.loading import build

_DENSE: Config = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 128,  # heads of 64, as narrower ones never reach Metal's fused kernels
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
# This type also has attention sinks and a sliding window.
_EXPERTS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS |= {"head_dim": 64, "sliding_window": 16}
CONFIGS = {"dense": _DENSE, "experts": _DENSE | _EXPERTS}


def save(folder: Path, config: Config) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    model = build(ModelFolder(str(folder), None, folder, config), None)
    random = np.random.default_rng(0)
    weights = {}
    for name, array in dict(tree_flatten(model.parameters())).items():
        noise = random.normal(size=array.shape)
        values = np.exp(0.3 * noise) if array.ndim == 1 else noise / np.sqrt(array.shape[-1])
        weights[name] = mx.array(values.astype(np.float32)).astype(mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
