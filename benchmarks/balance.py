"""How evenly many ranks share a job by blocks, and what rank 0 sends, by counts and not by time.

The model has Llama 3's proportions at a sixteenth of its width, and only rank 0 reads its files.
A rank's work is the FLOP of its matrix products.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import runs
from tests import ranks, tiny

_SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 32}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8016}
_COUNTED = """
import os, sys, distq.backend; distq.backend.prepare()
import mlx.core as mx, distq.cli
from distq.parallel import weights
rank, flop = os.environ["OMPI_COMM_WORLD_RANK"], [0]
if rank != "0": weights._places = lambda _: []
def counting(product, left):
    def counted(*given, **options):
        result = product(*given, **options)
        flop[0] += 2 * result.size * given[left].shape[-1]
        return result
    return counted
mx.array.__matmul__, mx.addmm = counting(mx.array.__matmul__, 0), counting(mx.addmm, 1)
status = distq.cli.main(sys.argv[2:])
open(f"{sys.argv[1]}/flop{rank}", "w").write(str(flop[0])); sys.exit(status)
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.balance", description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "source")).mkdir()
        tiny.save_model(source, "llama", **_SHAPE)
        (text := Path(name, "text.txt")).write_text(tiny.prose(40_000, 0))
        job = [*tiny.job(source, Path(name, "out"), text), "--parallel", "blocks"]
        job += [
            "--num-samples",
            128,
            "--sequence-length",
            32,
            "--shares",
            ",".join("1" * options.ranks),
        ]
        runs.execute(ranks.line(options.ranks, "-c", _COUNTED, name, *job, *flags))
        flop = [int(Path(name, f"flop{rank}").read_text()) for rank in range(options.ranks)]
        log = map(json.loads, Path(name, "out.distq.jsonl").read_text().splitlines())
        sent = next(record for record in log if record["event"] == "usage")["sent_bytes"][0]
        size = (source / "model.safetensors").stat().st_size
    shares = [f"{own * len(flop) / sum(flop):.2f}" for own in flop]
    print(f"Each rank's work over the mean: {', '.join(shares)}.")
    print(f"Rank 0 sent {sent / size:.2f} times the source's bytes.")


if __name__ == "__main__":
    main()
