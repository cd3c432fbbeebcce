"""For every type that both libraries know, compare distq's 8-bit output with transformers."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.sweep.configs import model_types  # first, as it sets MLX up

# isort: split
import transformers
from mlx_lm.utils import MODEL_REMAPPING

from benchmarks.oracle import sizes
from benchmarks.oracle.judge import Verdict, judge
from distq.backend.kernels import fast_kernels

START, END = "<!-- oracle:start -->", "<!-- oracle:end -->"
_HEADER = ["| Type | KL at 8 bits | KL when misread | Refused |", "|---" * 4 + "|"]


def main() -> int:
    known = sorted(
        t for t in {*model_types(), *MODEL_REMAPPING} if t in transformers.CONFIG_MAPPING
    )
    known += ["deepseek_v4", "step3p7", *sizes.VARIANTS]  # mlx-vlm runs the first two
    parser = argparse.ArgumentParser(prog="scripts/oracle.sh", description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with PyTorch")
    parser.add_argument("--types", nargs="+", choices=known, default=known, metavar="TYPE")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace this page's table")
    options = parser.parse_args()
    rows, passed, wrong = [], 0, 0
    with tempfile.TemporaryDirectory() as made:
        line = [options.python, "-m", "benchmarks.oracle.make", made, *options.types]
        subprocess.run(line, check=True)
        for folder in (Path(made, name) for name in options.types):
            if (folder / "error.txt").exists():
                rows.append(f"| `{folder.name}` | | | not compared: no tiny model was built |")
                continue
            with tempfile.TemporaryDirectory() as work, fast_kernels():
                verdict = judge(folder, Path(work).resolve())
            passed, wrong = passed + ("saved" in verdict.agreed), wrong + bool(verdict.wrong)
            rows.append(_row(folder.name, verdict))
            print(rows[-1], flush=True)
    counts = f"Types: {len(rows)}; agree: {passed}; wrong: {wrong}."
    summary = f"With transformers {transformers.__version__}. {counts}"
    print(summary)
    if options.write:
        table = "\n".join([START, summary, "", *_HEADER, *rows, END])
        page = re.sub(f"{START}.*{END}", lambda _: table, options.write.read_text(), flags=re.S)
        options.write.write_text(page)
    return int(wrong > 0)


def _row(name: str, verdict: Verdict) -> str:
    remark = ", ".join(verdict.refused)
    if reason := verdict.refused.get("saved"):
        remark = "always: " + re.sub(r"^.*?: |\. [A-Z].*", "", reason)[:160]
    remark += "".join(f" WRONG with {case}: {how}." for case, how in verdict.wrong.items())
    figures = ["" if kl is None else f"{kl:.4f}" for kl in (verdict.kl, verdict.planted)]
    return f"| {' | '.join([f'`{name}`', *figures, remark])} |"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit(main())
