"""Time distq beside mlx-lm's AWQ, on the first blocks of a model, alone and on two ranks.

Prints Markdown. Run it on an idle machine.
"""

import argparse
import contextlib
import json
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import models, quality, rigs, runs
from distq.cli.launch.hostfile import Host, read_hostfile
from distq.methods.sensitivity import tile_size
from distq.settings import PRESETS, QuantizeSettings
from distq.sources.folder import locate

TIMED = ("fast", "balanced")
ONCE_A_JOB = ("files", "embeddings", "head")
ALONE = "1 rank"
_BARE_MATMUL = """
import json, sys, time, distq.backend; distq.backend.prepare()
import mlx.core as mx
from distq.backend import device; device.keep_freed_buffers()
tokens, shapes = json.loads(sys.argv[1])
triples = [(mx.ones((tokens, n)), mx.ones((m, n)), mx.ones((tokens, m))) for m, n in shapes]
def products(): mx.eval([(x @ w.T, g @ w, g.T @ x) for x, w, g in triples])
products(); start, count = time.perf_counter(), 0
while time.perf_counter() - start < 4: products(); count += 1
print(count * 6 * tokens * sum(m * n for m, n in shapes) / (time.perf_counter() - start))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="of Llama's kind")
    parser.add_argument("--data", type=Path, required=True, help="text to calibrate on")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--hostfile", type=Path, help="also time these hosts, with distq on each")
    parser.add_argument("--results", type=Path, help="a JSON file for every run's records")
    parser.set_defaults(num_samples=quality.SAMPLES, sequence_length=quality.LENGTH)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    config = locate(options.model).config
    scale = config["num_hidden_layers"] / options.blocks
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = models.first_blocks(options.model, options.blocks, folder / "source")
        common = ["--model", model, "--bits", 3, "--embed-bits", quality.EMBED_BITS]
        windows = quality.save_windows(options, folder / "windows.npz")
        peer = [sys.executable, "-m", "benchmarks.peers", "mlx-awq", "--windows", windows]
        runs.execute([*rigs.alone(), *peer, *common, "--mlx-path", folder / "awq"])
        awq = json.loads((folder / "awq/peer.json").read_text())["wall_seconds"] * scale

        common += ["--data", options.data.resolve()]
        common += ["--num-samples", quality.SAMPLES, "--sequence-length", quality.LENGTH]
        timed, rate = {}, 0.0
        for rig, launcher in _rigs(options, folder):
            for preset in TIMED:
                print(f"Timing {preset} on {rig}", file=sys.stderr)
                flags = [*common, "--preset", preset]
                timed[preset, rig] = runs.quantize(launcher, folder / "out", flags)
            rate = rate or _matmul_rate(config, rigs.alone())
        both = _matmul_rate(config, rigs.ranks([Host("localhost", 2)]))
    if options.results:
        options.results.write_text(json.dumps({" on ".join(k): vars(r) for k, r in timed.items()}))
    print(f"{platform.platform()}, {options.blocks} blocks of {options.model}.\n")
    print(f"mlx-lm's AWQ, whole job: {awq:.0f} s.")
    print(f"Bare matmul: {rate / 1e9:.0f} GFLOP/s, and {both / rate:.2f} times that on 2 ranks.\n")
    print(_jobs(timed, awq, scale))
    print(_stages(timed, config, options.blocks, rate))


def _rigs(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, list[str]]]:
    offered = {
        ALONE: contextlib.nullcontext(rigs.alone()),
        "2 ranks": contextlib.nullcontext(rigs.ranks([Host("localhost", 2)])),
    }
    if rigs.HAS_NAMESPACES:
        offered["2 ranks, 1 Gbit/s apart"] = rigs.gigabit_apart(folder / "hosts")
    if rigs.PINS_CORES:
        offered["2 ranks, one at half speed"] = rigs.second_rank_at_half_speed()
    if options.hostfile:
        offered["the hostfile"] = contextlib.nullcontext(
            rigs.ranks(read_hostfile(options.hostfile))
        )
    for name, rig in offered.items():
        with rig as launcher:
            yield name, launcher


def _whole_job(run: runs.Run, scale: float) -> float:
    return sum(s * (1 if k in ONCE_A_JOB else scale) for k, s in run.usage["seconds"].items())


def _jobs(timed: dict[tuple[str, str], runs.Run], awq: float, scale: float) -> str:
    header = ["preset", "on", "whole job, s", "AWQ over it", "speed-up", "held-out KL"]
    header += ["MB sent", "peak MB", "plan: size", "memory", "time"]
    rows = [
        [
            preset,
            rig,
            f"{(seconds := _whole_job(run, scale)):.0f}",
            f"{awq / seconds:.1f}",
            f"{_whole_job(timed[preset, ALONE], scale) / seconds:.2f}",
            f"{run.end['quality']['kl']:.4f}",
            f"{run.usage['sent_bytes'][0] / 1e6:.0f}",
            f"{run.peak_bytes / 1e6:.0f}",
            *run.against_the_plan(),
        ]
        for (preset, rig), run in sorted(timed.items(), key=lambda item: TIMED.index(item[0][0]))
    ]
    return runs.table(header, rows)


def _stages(timed: dict[tuple[str, str], runs.Run], config: dict, blocks: int, rate: float) -> str:
    """Only the products that a stage cannot do without count toward its share."""
    weights = sum(rows * inputs for rows, inputs in _shapes(config))
    forward = 2 * quality.LENGTH * (weights + quality.LENGTH * config["hidden_size"])
    settings = QuantizeSettings(model="any", num_samples=quality.SAMPLES)
    weighing = 2 * quality.LENGTH * config["hidden_size"] * tile_size(config["hidden_size"])
    step = (3 * forward + weighing) * settings.batch_size
    flop = {
        "source": forward * (settings.num_samples + settings.held_out_samples),
        "tesseraq": step * PRESETS["balanced"].tesseraq_steps,
    }
    seconds = [timed[preset, ALONE].usage["seconds"] for preset in TIMED]
    rows = []
    for stage, last in seconds[-1].items():
        per = 1 if stage in ONCE_A_JOB else blocks
        share = f"{flop[stage] * blocks / last / rate:.0%}" if stage in flop else ""
        times = [f"{one[stage] / per:.1f}" if stage in one else "" for one in seconds]
        rows.append([stage, "job" if stage in ONCE_A_JOB else "block", *times, share])
    return runs.table(["stage", "seconds a", *TIMED, "share of the matmul rate"], rows)


def _shapes(config: dict) -> list[tuple[int, int]]:
    width, mlp = config["hidden_size"], config["intermediate_size"]
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    return [*[(width, width), (shared, width), (mlp, width)] * 2, (width, mlp)]


def _matmul_rate(config: dict, launcher: list[str]) -> float:
    """Of a step's products alone: forward, and both gradients."""
    given = json.dumps([quality.LENGTH, _shapes(config)])
    rates = runs.execute([*launcher, sys.executable, "-c", _BARE_MATMUL, given])
    return sum(map(float, rates.split()))


if __name__ == "__main__":
    main()
