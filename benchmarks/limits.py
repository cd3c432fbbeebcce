"""Whether `--max-memory` holds, and how little of it a job needs, over a seeded grid of jobs.

Each job's limit is raised to what its refusals say that it needs, until it runs. It must also run
under 1.3 times the peak that it had then, and with twice that limit. No run may pass its limit.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.sweep.configs import tiny_config
from tests import tiny

AXES: dict[str, list[Any]] = {
    "type": ["llama", "mixtral", "qwen3_next", "gemma3_text"],
    "heads": [4, 32],
    "length": [256, 2048, 512],
    "vocabulary": [384, 32768, 4096],
    "preset": ["balanced", "fast", "best", "nearest", "balanced"],
    "data": ["text.txt", "self", "rows.jsonl"],
}
MOST_SLACK = 1.3
_SHORT_STAGES = {
    "balanced": ["--tesseraq-steps", 2],
    "best": ["--tesseraq-steps", 2, "--anneal-steps", 2, "--distill-steps", 2],
}
_UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}
_WATCHED = (
    "import sys, distq.cli; status = distq.cli.main(); from distq.backend import device\n"
    "print(device.peak_bytes()); sys.exit(status)"
)


def grid(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Every value of each axis comes about equally often."""
    chance = random.Random(seed)
    columns = [chance.sample((values * count)[:count], count) for values in AXES.values()]
    return (dict(zip(AXES, row, strict=True)) for row in zip(*columns, strict=True))


def prepare(case: dict[str, Any], folder: Path) -> list[Any]:
    """Writes the model and its data, and returns the job's flags."""
    tiny.CONFIGS.setdefault(case["type"], tiny_config(case["type"]))
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_experts": 16, "head_dim": 16}
    sizes |= {"num_attention_heads": case["heads"], "vocab_size": case["vocabulary"]}
    sizes |= {"num_local_experts": 8, "max_position_embeddings": 4096, "sliding_window": 128}
    if case["type"] in ("llama", "mixtral"):
        sizes |= {"num_hidden_layers": 1, "sliding_window": None}
    (folder / "source").mkdir()
    tiny.save_model(folder / "source", case["type"], **sizes)
    (folder / "text.txt").write_text(tiny.prose(20_000, 0))
    rows = (json.dumps({"text": tiny.prose(200, seed)}) for seed in range(60))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    flags = ["-m", "source", "--preset", case["preset"], "--data", case["data"]]
    flags += ["--num-samples", 2, "--sequence-length", case["length"], "--restart", "--overwrite"]
    return flags + _SHORT_STAGES.get(case["preset"], [])


def attempt(flags: list[Any], limit: float, folder: Path) -> tuple[int, float | None]:
    """The process's peak, and the limit that it asks for if it is refused."""
    line = [sys.executable, "-c", _WATCHED, "quantize", *flags, f"--max-memory={limit / 1e6:.1f}MB"]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, cwd=folder)
    peak = int(done.stdout.split()[-1])
    if done.returncode in (0, 3):
        return peak, None
    if "Block " in done.stderr or "memory" not in done.stderr.splitlines()[-1]:
        sys.exit(f"{done.stderr}That is no refusal before the first block.")
    needed = re.search(r"([\d.]+) (\w+) of memory on", done.stderr)
    return peak, 1.02 * float(needed[1]) * _UNITS[needed[2]] if needed else 1.1 * limit


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--count", type=int, default=12, help="of jobs in the grid")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="some of the jobs")
    options = parser.parse_args()
    header = ["job", *AXES, "limit, MB", "peak", "peak at twice that", "holds"]
    print(runs.table(header, []), end="")
    failures = 0
    for number, case in enumerate(grid(options.count, options.seed)):
        if options.only and number not in options.only:
            continue
        with tempfile.TemporaryDirectory() as name:
            flags, limit, refusals_hold = prepare(case, Path(name)), 200e6, True
            for tries in itertools.count():
                peak, asked = attempt(flags, limit, Path(name))
                if asked is None:
                    break
                refusals_hold &= peak <= limit or not tries  # the first is below Python's own need
                limit = max(asked, 1.02 * limit)
            if limit > MOST_SLACK * peak:
                peak, asked = attempt(flags, limit := MOST_SLACK * peak, Path(name))
            roomy, _ = attempt(flags, 2 * limit, Path(name))
        holds = refusals_hold and asked is None and peak <= limit and roomy <= 2 * limit
        failures += not holds
        figures = [f"{size / 1e6:.0f}" for size in (limit, peak, roomy)]
        cells = [number, *case.values(), *figures, "yes" if holds else "NO"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
