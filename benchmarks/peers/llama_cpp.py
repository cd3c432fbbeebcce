"""llama.cpp's quantizers on GPT-2 or a Llama with its kind of tokenizer, expanded to be scored.

They need llama-imatrix and llama-quantize on the path. Q8_0, which loses next to nothing, checks
the way there and back.
"""

import json
import shutil
import tempfile
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer

from benchmarks.peers.job import Job, Report
from benchmarks.runs import cpu_seconds, execute
from distq.sources.folder import ModelFolder
from distq.sources.locating import locate

_ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA}


def run(job: Job, path: Path, report: Report) -> None:
    source, kind = locate(job.model), report.method.removeprefix("gguf-")
    if source.config["model_type"] not in _ARCHITECTURES:
        raise SystemExit(f"{report.method} is set up for GPT-2 and SmolLM2. Give such a --model.")
    source.fetch_weights()
    arrays = mx.load(str(source.weight_files()[0]))
    names = _names(source, list(arrays))
    # The types of one job share these two.
    whole, matrix = path.parent.parent / "source.gguf", path.parent.parent / "imatrix.gguf"
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        if not matrix.exists():
            write_source(whole, source)
            tokenizer = Tokenizer.from_file(str(source.path / "tokenizer.json"))
            (text := Path(work, "t.txt")).write_text(tokenizer.decode(job.train.ravel().tolist()))
            flags = ["-c", job.train.shape[1], "-t", 1, "--no-ppl"]
            execute(["llama-imatrix", "-m", whole, "-f", text, "-o", matrix, *flags])
        before, out = cpu_seconds(), Path(work, "quantized.gguf")
        flags = ["--imatrix", matrix, "--token-embedding-type", "q8_0"]
        execute(["llama-quantize", *flags, whole, out, kind, 1])
        report.cpu_seconds, tensors = cpu_seconds() - before, gguf.GGUFReader(out).tensors
        bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        report.settings["bits_per_weight"] = float(bits)
        expanded = {}
        for tensor in tensors:
            values, own = (
                mx.array(gguf.dequantize(tensor.data, tensor.tensor_type)),
                names[tensor.name],
            )
            values = _laid_out(tensor.name, values, source, back=True)
            expanded[own] = mx.contiguous(values.astype(arrays[own].dtype))
            mx.eval(expanded[own])
        path.mkdir()
        mx.save_safetensors(str(path / "model.safetensors"), expanded, {"format": "mlx"})
    for file in [source.path / "config.json", *source.path.glob("tokenizer*.json")]:
        shutil.copy(file, path)


def _names(source: ModelFolder, own: list[str]) -> dict[str, str]:
    """By llama.cpp's name for each tensor, the source's."""
    config, is_gpt2 = source.config, source.config["model_type"] == "gpt2"
    depth = config["n_layer" if is_gpt2 else "num_hidden_layers"]
    table = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], depth)
    found = {table.get_name("transformer." * is_gpt2 + n, (".weight", ".bias")): n for n in own}
    return {theirs: name for theirs, name in found.items() if theirs}


def _laid_out(name: str, array: mx.array, source: ModelFolder, back: bool = False) -> mx.array:
    """GPT-2 stores its matrices transposed, and llama.cpp keeps rotary pairs side by side."""
    config = source.config
    if config["model_type"] == "gpt2":
        return array.T if name.startswith("blk.") else array
    if not name.endswith(("attn_q.weight", "attn_k.weight")):
        return array
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    pairs = (half, 2) if back else (2, half)
    return array.reshape(-1, *pairs, array.shape[1]).swapaxes(1, 2).reshape(array.shape)


def write_source(file: Path, source: ModelFolder) -> None:
    source.fetch_weights()
    config, own = source.config, mx.load(str(source.weight_files()[0]))
    arrays = {n: _laid_out(n, own[name], source) for n, name in _names(source, list(own)).items()}
    writer = gguf.GGUFWriter(file, config["model_type"])
    if config["model_type"] == "gpt2":
        sizes = [config[key] for key in ("n_layer", "n_ctx", "n_embd", "n_head")]
        writer.add_feed_forward_length(4 * config["n_embd"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
        writer.add_tokenizer_pre("gpt-2")
    else:
        keys = "num_hidden_layers", "max_position_embeddings", "hidden_size", "num_attention_heads"
        sizes = [config[key] for key in keys]
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_tokenizer_pre("smollm")
    writer.add_block_count(sizes[0])
    writer.add_context_length(sizes[1])
    writer.add_embedding_length(sizes[2])
    writer.add_head_count(sizes[3])
    bpe = json.loads((source.path / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    for name, array in arrays.items():
        writer.add_tensor(name, np.array(mx.contiguous(array.astype(mx.float32))))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
