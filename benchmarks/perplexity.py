"""Check verify's perplexity against transformers' own loss, on the same windows of a real model."""

import argparse
import json
import subprocess
import sys

TOLERANCE = 1e-3
# For an interpreter that has PyTorch, and perhaps not distq.
REFERENCE = """
import json, sys, torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
total = count = 0
with torch.no_grad():
    for window in json.load(sys.stdin):
        tokens = torch.tensor([[token for token in window if token >= 0]])
        predicted = tokens.numel() - 1
        total += model(tokens, labels=tokens).loss.double() * predicted
        count += predicted
print(float((total / count).exp()))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", required=True, help="a text file to score on")
    parser.add_argument("--torch-python", required=True, help="has PyTorch and transformers")
    parser.add_argument("--num-samples", type=int, default=4)
    parser.add_argument("--sequence-length", type=int, default=128)
    return parser.parse_args()


def windows_of(flags: list[str]) -> list[list[int]]:
    """The very windows that `distq verify` scores with these flags."""
    from distq.calibration.corpus import Reader
    from distq.cli import verify
    from distq.events import ignore
    from distq.sources.locating import locate

    parser = argparse.ArgumentParser()
    verify.add_flags(parser)
    options = parser.parse_args(flags)
    settings = options.read_settings(options)
    folder = locate(settings.checkpoint)
    return list(Reader(folder, False, ignore).for_verify(settings, "").windows.tolist())


def output_of(line: list[str], given: str = "") -> str:
    return subprocess.run(line, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    options = parse_arguments()
    flags = [options.model, "--source", options.model, "--data", options.text, "--max-tokens=0"]
    flags += [
        f"--num-samples={options.num_samples}",
        f"--sequence-length={options.sequence_length}",
    ]
    report = json.loads(output_of([sys.executable, "-m", "distq", "verify", *flags, "--json"]))
    ours, kl = report["quality"]["perplexity"], report["quality"]["kl"]
    line = [options.torch_python, "-c", REFERENCE, options.model]
    theirs = float(output_of(line, json.dumps(windows_of(flags))))
    difference = abs(ours / theirs - 1)
    print(f"distq {ours:.5f}, transformers {theirs:.5f}, relative difference {difference:.1e}")
    print(f"KL from itself: {kl}")
    if not (difference <= TOLERANCE and kl == 0):
        sys.exit("They do not agree.")


if __name__ == "__main__":
    main()
