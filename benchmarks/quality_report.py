"""The quality benchmark's results as a Markdown table and as a plot."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import runs

Row = dict[str, Any]

_FIGURES = ("kl", "perplexity", "top1_agreement", "held_out_kl", "cpu_seconds")


def table(rows: list[Row]) -> str:
    header = ["bits", "method", "stored bits per weight", "seeds", "KL", "perplexity"]
    lines = [
        [
            row["bits"],
            row["method"],
            f"{row['bits_per_weight']:.2f}",
            row["seeds"],
            f"{row['kl']:.4f}" + f" ± {row['spread']:.4f}" * (row["seeds"] > 1),
            f"{row['perplexity']:,.2f}",
            f"{row['top1_agreement']:.3f}",
            f"{row['held_out_kl']:.4f}" if row["held_out_kl"] else "",
            f"{row['cpu_seconds'] / 60:.1f}" if row["cpu_seconds"] else "",
        ]
        for row in sorted(over_seeds(rows), key=lambda row: (-row["bits"], row["kl"]))
    ]
    return runs.table([*header, "top-1 agreement", "held-out KL", "CPU minutes"], lines)


def over_seeds(rows: list[Row]) -> Iterator[Row]:
    """Means. spread: half the range of KL."""
    alike = defaultdict(list)
    for row in rows:
        alike[row["bits"], row["group_size"], row["method"]].append(row)
    for seeds in alike.values():
        known = {key: [row[key] for row in seeds if row.get(key)] for key in _FIGURES}
        means = {key: statistics.mean(found) if found else None for key, found in known.items()}
        spread = (max(known["kl"]) - min(known["kl"])) / 2
        yield seeds[0] | means | {"seeds": len(seeds), "spread": spread}


def plot(rows: list[Row], file: Path) -> None:
    import matplotlib  # only in the `benchmarks` dependency group
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_size, by_time = figure.subplots(1, 2, sharey=True)
    rows = [row for row in over_seeds(rows) if not re.search("-no-|-self-", row["method"])]
    for method in sorted({row["method"] for row in rows}):
        own = [row for row in rows if row["method"] == method]
        ours = method.startswith(("fast", "balanced", "best", "time"))
        points = sorted((row["bits_per_weight"], row["kl"]) for row in own)
        (line,) = by_size.plot(*zip(*points, strict=True), "o-" if ours else "s--", label=method)
        for row in (row for row in own if row["cpu_seconds"]):
            point = row["cpu_seconds"] / 60, row["kl"]
            by_time.plot(*point, line.get_marker(), color=line.get_color())
            by_time.annotate(f"  {row['bits']}", point, fontsize=8)
    by_size.set(xlabel="stored bits per weight", ylabel="mean KL (nats)", yscale="log")
    by_time.set(xlabel="CPU minutes (each point has its bits)", xscale="log")
    for axes in (by_size, by_time):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "distq"}):
        figure.savefig(file, metadata={"Date": None})
