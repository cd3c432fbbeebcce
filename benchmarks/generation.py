"""Generation speed of distq and of stock mlx-lm, on one checkpoint and prompt, in one run.

Each runs in a process of its own, so that stock mlx-lm has none of distq's fast path. Speeds count
from the first token to the last, by the clock and by CPU time, which a busy machine disturbs less.
Exits 1 if distq is slower than stock, or on a Linux CPU less than twice as fast.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

PROMPT = "The history of the city begins"
Tokens = Callable[[], Iterator[int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--prompt", default=PROMPT, help="continued as plain text")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--cpu-time", action="store_true", help="judge by it, not by the clock")
    parser.add_argument("--only", choices=list(LOADERS), help=argparse.SUPPRESS)
    return parser.parse_args()


def stock(options: argparse.Namespace) -> Tokens:
    import mlx_lm

    model, tokenizer = mlx_lm.load(options.checkpoint)
    return lambda: (
        step.token
        for step in mlx_lm.stream_generate(model, tokenizer, options.prompt, options.max_tokens)
    )


def ours(options: argparse.Namespace) -> Tokens:
    import distq

    model = distq.load(options.checkpoint)
    settings = {"max_tokens": options.max_tokens, "ignore_chat_template": True}
    return lambda: (chunk.tokens[0].id for chunk in model.generate(options.prompt, **settings))


LOADERS = {"mlx-lm": stock, "distq": ours}


def measure(tokens: Tokens) -> tuple[float, float]:
    """Tokens per second of the clock, and of CPU time."""
    marks = [(time.perf_counter(), time.process_time()) for _ in tokens()]
    if len(marks) < 3:
        sys.exit("The answer is too short to time. Give another --prompt.")
    # The last is left out: distq hands it over only after the step that runs ahead has ended.
    clock, cpu = ((len(marks) - 2) / (b - a) for a, b in zip(marks[0], marks[-2], strict=True))
    return clock, cpu


def main() -> int:
    options = parse_arguments()
    if options.only:
        tokens = LOADERS[options.only](options)
        runs = [measure(tokens) for _ in range(options.repeats)]
        print(json.dumps([statistics.median(column) for column in zip(*runs, strict=True)]))
        return 0
    speeds = {}
    print("| | tokens per second | tokens per CPU second |\n|---|---|---|")
    for name in LOADERS:
        line = [sys.executable, "-m", "benchmarks.generation", *sys.argv[1:], "--only", name]
        printed = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
        speeds[name] = clock, cpu = json.loads(printed.splitlines()[-1])
        print(f"| {name} | {clock:.2f} | {cpu:.2f} |", flush=True)
    ratios = [a / b for a, b in zip(speeds["distq"], speeds["mlx-lm"], strict=True)]
    print(f"| ratio | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    return int(ratios[options.cpu_time] < (2 if sys.platform == "linux" else 1))


if __name__ == "__main__":
    sys.exit(main())
