"""Models made for measuring: the first blocks of a real one, or a random one of any size."""

import json
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx

from distq.sources.locating import locate


def first_blocks(model: str, blocks: int, folder: Path) -> Path:
    """For models whose weights are named like Llama's."""
    source = locate(model)
    source.fetch_weights()
    _start(source.path, source.config | {"num_hidden_layers": blocks}, folder)
    kept = {
        name: array
        for file in source.path.glob("*.safetensors")
        for name, array in mx.load(str(file)).items()
        if ".layers." not in name or int(name.split(".layers.")[1].split(".")[0]) < blocks
    }
    mx.save_safetensors(str(folder / "model.safetensors"), kept)
    return folder


def llama_config(blocks: int, width: int, mlp: int, vocabulary: int, dtype: str) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": blocks,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": width // 128,
        "num_key_value_heads": max(1, min(8, width // 512)),
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
    }


def random_llama(
    config: dict[str, Any], tokenizer_of: str, folder: Path, int4: bool = False
) -> Path:
    """A shard for each block. The blocks are copies of one, which costs the same to quantize."""
    scheme = {"weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": 32}}
    entry = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme}}
    _start(
        locate(tokenizer_of).path,
        config | {"quantization_config": entry} if int4 else config,
        folder,
    )
    width, mlp, dtype = config["hidden_size"], config["intermediate_size"], config["torch_dtype"]
    shared = 128 * config["num_key_value_heads"]

    def matrix(rows: int, inputs: int) -> mx.array:
        return (mx.random.uniform(-1, 1, (rows, inputs)) * inputs**-0.5).astype(getattr(mx, dtype))

    norm, table = mx.ones(width, getattr(mx, dtype)), matrix(config["vocab_size"], width)
    outer = {"model.embed_tokens": table * 32, "lm_head": table, "model.norm": norm}
    block = {
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
        **{f"self_attn.{name}_proj": matrix(width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": matrix(shared, width) for name in "kv"},
        **{f"mlp.{name}_proj": matrix(mlp, width) for name in ("gate", "up")},
        "mlp.down_proj": matrix(width, mlp),
    }
    outer, block = ({f"{name}.weight": a for name, a in part.items()} for part in (outer, block))
    for name in [name for name, array in block.items() if int4 and array.ndim == 2]:
        rows, inputs = block.pop(name).shape
        block[f"{name}_packed"] = mx.random.randint(0, 256, (rows, inputs // 2), mx.uint8).view(
            mx.int32
        )
        block[f"{name}_scale"] = mx.full((rows, inputs // 32), 0.02 * inputs**-0.5, mx.bfloat16)
    shards = [("", outer)]
    shards += [(f"model.layers.{index}.", block) for index in range(config["num_hidden_layers"])]
    for number, (prefix, arrays) in enumerate(shards):
        named = {f"{prefix}{name}": array for name, array in arrays.items()}
        mx.save_safetensors(str(folder / f"model-{number:05}.safetensors"), named)
    return folder


def _start(tokenizer: Path, config: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config))
