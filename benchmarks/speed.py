"""Time whole jobs alone and on two ranks, beside a bare matmul and mlx-lm's AWQ.

Prints Markdown. Run it on an idle machine.
"""

import argparse
import json
import platform
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import models, quality, rigs, runs
from distq.cli.launch.hostfile import Host, read_hostfile
from distq.settings import PRESETS, QuantizeSettings
from distq.sources.locating import locate

ALONE = "alone"
RIGS = ("local", "600", "30", "uneven")
_AWQ_BLOCKS = 2
_BARE_MATMUL = """
import time, distq.backend; distq.backend.prepare()
import mlx.core as mx
from distq.backend import device; device.keep_freed_buffers()
x, w = mx.ones((2048, 576)), mx.ones((1536, 576))
mx.eval(x @ w.T); start, count = time.perf_counter(), 0
while time.perf_counter() - start < 4: mx.eval(x @ w.T); count += 1
print(count * 2 * x.size * len(w) / (time.perf_counter() - start))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="of Llama's kind")
    parser.add_argument("--data", type=Path, required=True, help="text to calibrate on")
    parser.add_argument("--blocks", type=int, help="cut the model to its first blocks")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["fast", "balanced"])
    parser.add_argument("--rigs", nargs="*", choices=RIGS, default=RIGS, help="numbers: Mbit/s")
    parser.add_argument("--repeats", type=int, default=1, help="take the median of so many runs")
    parser.add_argument("--awq", action="store_true", help="time two blocks of it, and scale up")
    parser.add_argument("--hostfile", type=Path, help="also time these hosts, with distq on each")
    parser.set_defaults(num_samples=quality.SAMPLES, sequence_length=quality.LENGTH)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    blocks = options.blocks or locate(options.model).config["num_hidden_layers"]
    one, two = (_matmul_rate(rig) for rig in (rigs.alone(), rigs.ranks([Host("localhost", 2)])))
    print(f"{platform.platform()}, {blocks} blocks of {options.model}.\n")
    print(f"Bare matmul: {one / 1e9:.0f} GFLOP/s, and {two / one:.2f} times that on 2 ranks.\n")
    common = ["--bits", 3, "--embed-bits", quality.EMBED_BITS]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.awq:
            seconds = _awq_seconds(options, common, folder) * blocks / _AWQ_BLOCKS
            print(f"mlx-lm's AWQ: {seconds:.0f} s.\n")
        source = models.first_blocks(options.model, blocks, folder / "source")
        common += ["--model", source, "--data", options.data.resolve()]
        common += ["--num-samples", quality.SAMPLES, "--sequence-length", quality.LENGTH]
        header = ["preset", "on", "runs of blocks", "seconds", "speed-up", "of the matmul's"]
        header += ["held-out KL", "MB sent", "plan: size", "memory", "time"]
        print(runs.table(header, []), end="")
        alone: dict[str, runs.Run] = {}
        for preset in options.presets:
            for rig, launcher in _rigs(options, source):
                flags = [*common, "--preset", preset]
                tries = [
                    runs.quantize(launcher, folder / "out", flags) for _ in range(options.repeats)
                ]
                middle = statistics.median_high(run.seconds for run in tries)
                run = next(run for run in tries if run.seconds == middle)
                gain = alone.setdefault(preset, run).seconds / run.seconds
                cells = [preset, rig, run.plan["blocks_at_once"], f"{run.seconds:.0f}"]
                cells += ["", ""] if rig == ALONE else [f"{gain:.2f}", f"{gain * one / two:.0%}"]
                cells += [f"{run.end['quality']['kl']:.4f}", run.usage["sent_bytes"][0] // 10**6]
                print(f"| {' | '.join(map(str, cells + run.against_the_plan()))} |", flush=True)
                print(f"{preset} on {rig}: {run.usage['seconds']}", file=sys.stderr)


def _rigs(options: argparse.Namespace, source: Path) -> Iterator[tuple[str, list[str]]]:
    yield ALONE, rigs.alone()
    for name in options.rigs:
        if name == "local":
            yield "2 ranks", rigs.ranks([Host("localhost", 2)])
        elif name == "uneven" and rigs.PINS_CORES:
            with rigs.second_rank_at_half_speed() as launcher:
                yield "2 ranks, one at half speed", launcher
        elif name.isdigit() and rigs.HAS_NAMESPACES:
            yield f"2 ranks, {name} Mbit/s", rigs.apart(int(name), source)
        else:
            print(f"The rig {name} needs Linux, and a link needs root.", file=sys.stderr)
    if options.hostfile:
        yield "the hostfile", rigs.ranks(read_hostfile(options.hostfile))


def _awq_seconds(options: argparse.Namespace, flags: list[object], folder: Path) -> float:
    model = models.first_blocks(options.model, _AWQ_BLOCKS, folder / "short")
    windows = quality.save_windows(options, QuantizeSettings.seed, folder / "windows.npz")
    peer = [sys.executable, "-m", "benchmarks.peers", "mlx-awq", "--windows", windows]
    runs.execute([*rigs.alone(), *peer, *flags, "--model", model, "--mlx-path", folder / "awq"])
    return json.loads((folder / "awq/peer.json").read_text())["wall_seconds"]


def _matmul_rate(launcher: list[str]) -> float:
    return sum(map(float, runs.execute([*launcher, sys.executable, "-c", _BARE_MATMUL]).split()))


if __name__ == "__main__":
    main()
