"""The quality benchmark's results as a Markdown table and as a plot."""

from pathlib import Path
from typing import Any

from benchmarks import runs

Row = dict[str, Any]


def table(rows: list[Row]) -> str:
    header = ["bits", "method", "stored bits per weight", "KL", "perplexity", "top-1 agreement"]
    lines = [
        [
            row["bits"],
            row["method"],
            f"{row['bits_per_weight']:.2f}",
            f"{row['kl']:.4f}",
            f"{row['perplexity']:,.2f}",
            f"{row['top1_agreement']:.3f}",
            f"{row['held_out_kl']:.4f}" if row.get("held_out_kl") else "",
            f"{row['cpu_seconds'] / 60:.1f}" if row["cpu_seconds"] else "",
        ]
        for row in sorted(rows, key=lambda row: (-row["bits"], row["kl"]))
    ]
    return runs.table([*header, "held-out KL", "CPU minutes"], lines)


def plot(rows: list[Row], file: Path) -> None:
    import matplotlib  # only in the `benchmarks` dependency group
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    methods = {row["method"] for row in rows}
    for method in sorted(m for m in methods if "-no-" not in m and "-self-" not in m):
        points = sorted((r["bits_per_weight"], r["kl"]) for r in rows if r["method"] == method)
        ours = method.startswith(("fast", "balanced", "best"))
        axes.plot(*zip(*points, strict=True), "o-" if ours else "s--", label=method)
    axes.set(xlabel="stored bits per weight", ylabel="mean KL (nats)", yscale="log")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "distq"}):
        figure.savefig(file, metadata={"Date": None})
