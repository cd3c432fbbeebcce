"""llama.cpp's quantizers on GPT-2, whose widths suit them all, expanded again to be scored.

They need llama-imatrix and llama-quantize on the path.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.peers.job import Job, Report
from benchmarks.runs import cpu_seconds, execute
from distq.sources.folder import locate


def run(job: Job, path: Path, report: Report) -> None:
    source, kind = locate(job.model), report.method.removeprefix("gguf-")
    if source.config["model_type"] != "gpt2":
        raise SystemExit(f"{report.method} is set up for openai-community/gpt2. Give that --model.")
    source.fetch_weights()
    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, source.config["n_layer"]), {}
    for name, array in load_file(source.weight_files()[0]).items():
        if theirs := names.get_name(f"transformer.{name}", (".weight", ".bias")):
            arrays[theirs] = name, array
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        whole, matrix, text, out = (
            Path(work, n) for n in ("f32.gguf", "m.gguf", "t.txt", "q.gguf")
        )
        _write(
            whole, source.config, source.path, {n: _flipped(n, a) for n, (_, a) in arrays.items()}
        )
        tokenizer = Tokenizer.from_file(str(source.path / "tokenizer.json"))
        text.write_text(tokenizer.decode(job.train.ravel().tolist()))
        before, length = cpu_seconds(), job.train.shape[1]
        execute(
            [
                "llama-imatrix",
                "-m",
                whole,
                "-f",
                text,
                "-o",
                matrix,
                "-c",
                length,
                "-t",
                1,
                "--no-ppl",
            ]
        )
        execute(
            [
                "llama-quantize",
                "--imatrix",
                matrix,
                "--token-embedding-type",
                "q8_0",
                whole,
                out,
                kind,
                1,
            ]
        )
        report.cpu_seconds, tensors = cpu_seconds() - before, gguf.GGUFReader(out).tensors
        expanded = {
            arrays[t.name][0]: _flipped(t.name, gguf.dequantize(t.data, t.tensor_type))
            for t in tensors
        }
        bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        report.settings["bits_per_weight"] = float(bits)
        path.mkdir()
        save_file(expanded, path / "model.safetensors", {"format": "mlx"})
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(source.path / name, path)


def _flipped(name: str, array: np.ndarray) -> np.ndarray:
    """GPT-2 stores its blocks' matrices as (inputs, outputs)."""
    return np.ascontiguousarray(array.T if name.startswith("blk.") else array, np.float32)


def _write(file: Path, config: dict[str, Any], folder: Path, arrays: dict[str, np.ndarray]) -> None:
    writer = gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
