"""Quantize a model with one peer and write a stock MLX checkpoint, with a peer.json in it."""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.peers.job import Job, Report

# By each of llama.cpp's types, the bits that it stands beside.
_TYPES = {8: "Q8_0", 4: "Q4_K_M Q4_K_S IQ4_NL IQ4_XS", 3: "Q3_K_S IQ3_S", 2: "IQ2_M"}
GGUF = {f"gguf-{kind}": bits for bits, kinds in _TYPES.items() for kind in kinds.split()}
METHODS = ("mlx-convert", "mlx-mixed", "mlx-awq", "mlx-gptq", "mlx-dwq", "autoround", *GGUF)
TUNABLE = {"learning_rate": "mlx-dwq", "batch_size": "mlx-dwq", "sym": "autoround"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--model", required=True, help="Hugging Face id or local directory")
    parser.add_argument("--bits", type=int, choices=(2, 3, 4, 5, 6, 8), required=True)
    parser.add_argument("--group-size", type=int, choices=(32, 64, 128), default=64)
    parser.add_argument("--embed-bits", type=int, choices=(2, 3, 4, 5, 6, 8), default=8)
    parser.add_argument("--windows", type=Path, required=True, help="npz: train and held_out")
    parser.add_argument("--mlx-path", type=Path, required=True)
    parser.add_argument("--learning-rate", type=float, help="mlx-dwq only")
    parser.add_argument("--batch-size", type=int, help="mlx-dwq only")
    parser.add_argument("--sym", action=argparse.BooleanOptionalAction, help="autoround only")
    args = parser.parse_args()
    if args.method == "mlx-gptq" and args.bits not in (2, 4, 8):
        parser.error("mlx-gptq offers only 2, 4 and 8 bits")
    if args.mlx_path.exists():
        parser.error(f"{args.mlx_path} already exists")
    for name, method in TUNABLE.items():
        if getattr(args, name) is not None and args.method != method:
            parser.error(f"--{name.replace('_', '-')} applies only to {method}")
    return args


def import_runner(method: str) -> Callable[[Job, Path, Report], None]:
    """Imported late: AutoRound's environment has no distq, and distq's has no PyTorch."""
    if method == "autoround":
        from benchmarks.peers import autoround

        return autoround.run

    import distq.backend

    if warning := distq.backend.prepare():
        print(warning, file=sys.stderr)
    if method in GGUF:
        from benchmarks.peers import llama_cpp

        return llama_cpp.run
    from benchmarks.peers import mlx_quantizers

    return mlx_quantizers.run


def main() -> None:
    args = parse_arguments()
    with np.load(args.windows) as windows:
        train, held_out = windows["train"], windows["held_out"]
    overrides = {name: getattr(args, name) for name in TUNABLE if getattr(args, name) is not None}
    job = Job(args.model, args.bits, args.group_size, args.embed_bits, train, held_out, overrides)
    settings = {name: getattr(job, name) for name in ("model", "bits", "group_size", "embed_bits")}
    report = Report(args.method, settings=settings | {"train_shape": train.shape})

    parent = args.mlx_path.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{args.mlx_path.name}-", dir=parent) as beside:
        staged = Path(beside) / "checkpoint"
        import_runner(args.method)(job, staged, report)
        (staged / "peer.json").write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
        staged.rename(args.mlx_path)


if __name__ == "__main__":
    main()
