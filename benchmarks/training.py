"""Count the tokens that `distq improve` trains on a second, alone and on two ranks.

Prints Markdown. Run it on an idle machine. A checkpoint whose codes were fitted to other --data is
not rounded again, so all of the time goes to training.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import quality, rigs, runs
from distq.checkpoint import places
from distq.sources.locating import locate

# The run log's stages that recur in every round. The start and the checks are left out.
_ROUNDS = ("distillation", "source", "exchange", "files")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="of distq's, calibrated on other text")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", nargs="+", required=True, help="text to train on")
    parser.add_argument("--time", default="15m", help="of each run")
    parser.add_argument("--links", nargs="*", type=int, default=[600, 30], help="in Mbit/s")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    if options.links and not rigs.HAS_NAMESPACES:
        raise SystemExit("A link needs Linux and root. Pass --links with no value.")
    source = locate(options.source).path
    flags = [options.checkpoint, "--source", options.source, "--json"]
    flags += [f"--data={name}" for name in options.data]
    flags += ["--time", options.time, "--sequence-length", quality.LENGTH]
    launchers = {"alone": rigs.alone()}
    launchers |= {f"2 ranks, {rate} Mbit/s": rigs.apart(rate, source) for rate in options.links}
    print(runs.table(["on", "tokens", "tokens a second", "speed-up"], []), end="")
    rates = []
    for name, launcher in launchers.items():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "out")
            line = [*launcher, *runs.DISTQ, "improve", *flags, "--mlx-path", output]
            tokens = json.loads(runs.execute(line))["curve"][-1]["tokens"]
            records = map(json.loads, places.log_file(output).read_text().splitlines())
            seconds = next(one["seconds"] for one in records if one["event"] == "usage")
        rates.append(tokens / sum(seconds.get(stage, 0) for stage in _ROUNDS))
        print(f"| {name} | {tokens} | {rates[-1]:.1f} | {rates[-1] / rates[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
