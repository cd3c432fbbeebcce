"""Peak resident memory with `fast` on generated models, as depth, text and size grow."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import models, rigs, runs
from distq.cli.launch.hostfile import Host

# blocks, width, MLP width, dtype; samples, their length, --max-memory
CASES = {
    "base": (2, 512, 1408, "bfloat16", 16, 128, None),
    "ten times the blocks": (20, 512, 1408, "bfloat16", 16, 128, None),
    "more samples": (2, 512, 1408, "bfloat16", 48, 256, "1.1GB"),
    "ten times those": (2, 512, 1408, "bfloat16", 480, 256, "1.1GB"),
    "6 GB": (134, 1024, 2816, "float32", 2, 32, "2GB"),
    "INT4": (124, 2048, 8192, "bfloat16", 2, 32, "2GB"),
}
_TOKENIZER, _VOCABULARY = "HuggingFaceTB/SmolLM2-135M", 49152


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="text of 140,000 tokens or more")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    launcher = rigs.ranks([Host("localhost", options.ranks)]) if options.ranks > 1 else []
    rows = []
    for name in options.cases:
        blocks, width, mlp, dtype, samples, length, limit = CASES[name]
        is_int4 = name == "INT4"  # its values are kept, so there is nothing to calibrate
        with tempfile.TemporaryDirectory() as folder:
            config = models.llama_config(blocks, width, mlp, _VOCABULARY, dtype)
            source = models.random_llama(config, _TOKENIZER, Path(folder) / "source", is_int4)
            size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
            flags = [
                "--model",
                source,
                "--preset",
                "nearest" if is_int4 else "fast",
                "--data",
                options.data,
            ]
            flags += ["--num-samples", samples, "--sequence-length", length, "--dtype", "bfloat16"]
            flags += ["--max-memory", limit] if limit else []
            before = runs.cpu_seconds()
            run = runs.quantize(launcher, Path(folder) / "out", flags)
        figures = [f"{size / 1e6:.0f}", f"{samples} × {length}", limit or ""]
        figures += [f"{run.peak_bytes / 1e6:.0f}", f"{runs.cpu_seconds() - before:.0f}"]
        rows.append([name, *figures, *run.against_the_plan()[:2]])
    header = ["case", "source MB", "samples", "limit", "peak MB", "CPU seconds"]
    print(runs.table([*header, "plan: size", "memory"], rows))


if __name__ == "__main__":
    main()
