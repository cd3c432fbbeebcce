"""Memory and time to draw calibration windows from JSON Lines files of growing size.

python -m benchmarks.data --model MODEL --text TEXT_FILE [--gigabytes 0.5 1 2]

The records are passages of the text. Each draw runs in a new process, whose peak memory
includes the imports and the tokenizer.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distq import backend

WINDOWS, LENGTH = 128, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="whose tokenizer to use")
    parser.add_argument("--text", type=Path, help="a plain text to make records of")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 1, 2])
    parser.add_argument("--draw", help="measure this source alone, in place of --text")
    options = parser.parse_args()
    if options.draw:
        print(draw(options.model, options.draw))
        return
    if options.text is None:
        parser.error("give --text or --draw")
    block = records(options.text.read_text())
    with tempfile.TemporaryDirectory() as folder, Path(folder, "records.jsonl").open("wb") as file:
        for gigabytes in sorted(options.gigabytes):
            while file.tell() < gigabytes * 1e9:
                file.write(block)
            file.flush()
            print(f"{file.tell() / 1e9:.2f} GB: ", end="", flush=True)
            flags = ["--model", options.model, "--draw", file.name]
            subprocess.run([sys.executable, "-m", "benchmarks.data", *flags], check=True)


def records(text: str) -> bytes:
    """Lines of 100 to 4,000 characters."""
    chance = random.Random(0)
    starts = [chance.randrange(len(text)) for _ in range(5000)]
    rows = ({"id": at, "text": text[at : at + chance.randrange(100, 4000)]} for at in starts)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def draw(model: str, data: str) -> str:
    backend.prepare()
    from distq.calibration.corpus import Reader
    from distq.events import ignore
    from distq.settings.data import DataSettings
    from distq.sources.locating import locate

    reader = Reader(locate(model), False, ignore)
    started = time.process_time()
    reader.for_calibration(DataSettings(data=data), WINDOWS, LENGTH, seed=123)
    seconds = time.process_time() - started
    return f"{seconds:.1f} CPU seconds, peak {peak_megabytes():.0f} MB"


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


if __name__ == "__main__":
    main()
