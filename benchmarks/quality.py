"""Run distq and its peers on the same calibration windows, and score them alike.

Checkpoints and results are kept. To run one again, delete its folder and its rows.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from benchmarks import quality_report
from benchmarks.peers.__main__ import GGUF
from benchmarks.peers.__main__ import METHODS as PEERS
from benchmarks.runs import DISTQ, cpu_seconds, execute
from distq import backend
from distq.settings import QuantizeSettings
from distq.settings.data import DataSettings

VARIANTS = {
    **{preset: ["--preset", preset] for preset in ("nearest", "fast", "balanced", "best", "awq")},
    "balanced-uniform": ["--preset", "balanced", "--uniform"],
    "fast-mixed": ["--preset", "fast"],  # at the size of the uniform checkpoint
    "fast-rotation": ["--preset", "fast", "--rotation"],
    "fast-self-text": ["--preset", "fast", "--data", "self"],
    **{
        f"fast-no-{stage}": ["--preset", "fast", f"--no-{stage}"]
        for stage in ("range-search", "compensation", "correction")
    },
    "best-no-distillation": ["--preset", "best", "--distill-steps", "0"],
    "balanced-no-annealing": ["--preset", "balanced", "--anneal-steps", "0"],
    "balanced-no-tesseraq": ["--preset", "balanced", "--tesseraq-steps", "0"],
    **{f"time-{time}": ["--time", time] for time in ("15m", "30m", "1h", "2h")},
}
DEFAULT_METHODS = [*VARIANTS, *PEERS]
VARIANTS |= {f"{name}+awq": [*flags, "--awq"] for name, flags in VARIANTS.items()}
# mlx-lm's model asks for 8 bits in these, and the comparison is at uniform bits.
RAISED_LAYERS = {"ibm-granite/granite-3.1-1b-a400m-instruct": ("*.o_proj", "*.down_proj")}
WIDE_ENOUGH = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
SAMPLES, LENGTH, SCORED_WINDOWS, GROUP_SIZE, EMBED_BITS = 64, 256, 16, 64, 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True, help="text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="texts to score on")
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps the checkpoints")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3, 2])
    parser.add_argument("--num-samples", type=int, default=SAMPLES, help="to calibrate on")
    parser.add_argument("--sequence-length", type=int, default=LENGTH, help="of those")
    parser.add_argument("--embed-bits", type=int, default=EMBED_BITS)
    parser.add_argument("--group-size", type=int, default=GROUP_SIZE)
    parser.add_argument("--dtype", help="of distq's scales (default: the source's)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[QuantizeSettings.seed])
    parser.add_argument(
        "--methods", nargs="+", choices=[*VARIANTS, *PEERS], default=DEFAULT_METHODS, metavar="NAME"
    )
    parser.add_argument("--autoround-python", help="an interpreter with auto-round; else skipped")
    parser.add_argument(
        "--plot", type=Path, help="an SVG file for KL against size, and against time"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    job = {"model": options.model, "data": options.data.name}
    job |= {"windows": windows_in_words(options), "embed_bits": options.embed_bits}
    runs = []
    for bits, method, seed in itertools.product(options.bits, options.methods, options.seeds):
        if reason := why_skipped(method, bits, options):
            print(f"Skipping {method} at {bits} bits: {reason}.", file=sys.stderr)
        else:
            runs.append(
                {"method": method, "bits": bits, "group_size": options.group_size, "seed": seed}
            )
    for text in options.text:
        scored, rows = job | {"text": text.name}, read(options.results)
        keys = [scored | run for run in runs]
        keys = [key for key in keys if not any(key.items() <= row.items() for row in rows)]
        made = [checkpoint_for(key["method"], key["bits"], key["seed"], options) for key in keys]
        new = [key | row for key, row in zip(keys, scores(made, text, options), strict=True)]
        rows = read(options.results) + new  # another benchmark may have added some by now
        options.results.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        shown = [row for row in rows if scored.items() <= row.items()]
        print(f"On {text.name}:\n\n{quality_report.table(shown)}")
        if options.plot is not None and text == options.text[0]:
            quality_report.plot(shown, options.plot)


def read(results: Path) -> list[dict[str, Any]]:
    return json.loads(results.read_text()) if results.exists() else []


def windows_in_words(options: argparse.Namespace) -> str:
    return f"{options.num_samples}x{options.sequence_length}"


def why_skipped(method: str, bits: int, options: argparse.Namespace) -> str | None:
    if method == "mlx-gptq" and bits not in (2, 4, 8):
        return "it does not offer that width"
    if GGUF.get(method, bits) != bits or (method in GGUF and options.model not in WIDE_ENOUGH):
        return f"it needs {GGUF[method]} bits, and widths that divide by 256"
    if method == "autoround" and options.autoround_python is None:
        return "no --autoround-python was given"
    return None


def checkpoint_for(method: str, bits: int, seed: int, options: argparse.Namespace) -> Path:
    job = f"{Path(options.model).name}-{options.data.stem}"
    job += f"-{windows_in_words(options)}-{options.embed_bits}-{options.group_size}-{seed}"
    output: Path = options.work_dir / job / f"{method}-{bits}"
    if output.exists():
        return output
    output.parent.mkdir(parents=True, exist_ok=True)
    flags = ["--model", options.model, "--mlx-path", output, "--bits", bits]
    flags += ["--group-size", options.group_size]
    if method.startswith("fast-mixed"):
        uniform = json.loads(
            (checkpoint_for("nearest", bits, seed, options) / "distq.json").read_text()
        )
        flags += ["--target-bits", uniform["report"]["bits_per_weight"]]
    else:
        flags += ["--embed-bits", options.embed_bits]
    if method in PEERS:
        python = options.autoround_python if method == "autoround" else sys.executable
        windows = save_windows(options, seed, output.parent / "windows.npz")
        line = [python, "-m", "benchmarks.peers", method, *flags, "--windows", windows]
    else:
        flags += ["--sequence-length", options.sequence_length, "--seed", seed]
        flags += ["--num-samples", options.num_samples] * ("--time" not in VARIANTS[method])
        flags += ["--dtype", options.dtype] * bool(options.dtype)
        is_uniform = method.startswith(("nearest", "fast", "awq", "balanced-uniform"))
        for pattern in RAISED_LAYERS.get(options.model, ()) * (
            is_uniform and "mixed" not in method
        ):
            flags += ["--layer-bits", f"{pattern}={bits}"]
        if "--data" not in VARIANTS[method]:  # a second --data would be mixed in
            flags += ["--data", options.data]
        line = [*DISTQ, "quantize", *flags, *VARIANTS[method]]
    before = cpu_seconds()
    execute(line)
    seconds_file(output).write_text(f"{cpu_seconds() - before:.0f}")
    if "-no-distillation" in method:
        distilled = checkpoint_for(method.replace("-no-distillation", ""), bits, seed, options)
        require_same_codes(output, distilled)
    return output


def require_same_codes(before: Path, after: Path) -> None:
    """Distillation changes no code, so otherwise the two are separate draws and do not compare."""
    with (
        safe_open(before / "model.safetensors", "numpy") as one,
        safe_open(after / "model.safetensors", "numpy") as other,
    ):
        codes = [name for name in one.offset_keys() if one.get_slice(name).get_dtype() == "U32"]
        if not all(np.array_equal(one.get_tensor(n), other.get_tensor(n)) for n in codes):
            sys.exit(f"{before} is not {after} before its distillation. Remove both, and repeat.")


def save_windows(options: argparse.Namespace, seed: int, file: Path) -> Path:
    """The very windows that distq draws."""
    backend.prepare()
    from distq.calibration.corpus import Reader
    from distq.events import ignore
    from distq.sources.locating import locate

    settings = QuantizeSettings(model=options.model, num_samples=options.num_samples)
    reader = Reader(locate(options.model), False, ignore)
    train, length = options.num_samples, options.sequence_length
    count = train + settings.held_out_samples
    data = DataSettings(data=str(options.data))
    windows = reader.for_calibration(data, count, length, seed).windows
    np.savez(file, train=windows[:train], held_out=windows[train:])
    return file


def scores(made: list[Path], text: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    """In one command, so that the source runs once."""
    if not made:
        return []
    flags = ["--source", options.model, "--data", text, "--json", "--max-tokens", 0]
    flags += ["--num-samples", SCORED_WINDOWS, "--sequence-length", LENGTH]
    document = json.loads(execute([*DISTQ, "verify", *made, *flags]))
    return list(map(figures, made, document.get("checkpoints", [document])))


def figures(checkpoint: Path, report: dict[str, Any]) -> dict[str, Any]:
    timed, record = seconds_file(checkpoint), checkpoint / "distq.json"
    held_out = json.loads(record.read_text())["report"]["quality"] if record.exists() else None
    if (peer := checkpoint / "peer.json").exists():  # a GGUF file is scored once it is expanded
        report |= json.loads(peer.read_text())["settings"]
    return {
        "bits_per_weight": round(report["bits_per_weight"], 3),
        **{k: round(report["quality"][k], 4) for k in ("kl", "perplexity", "top1_agreement")},
        "held_out_kl": round(held_out["kl"], 4) if held_out else None,
        "text_sha256": report["text"]["sha256"][:12],
        "cpu_seconds": int(timed.read_text()) if timed.exists() else None,
    }


def seconds_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.seconds")


if __name__ == "__main__":
    main()
