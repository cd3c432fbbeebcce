"""The sizes of one model side by side: a table and a plot, on each one's card."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from distq.checkpoint import card, writer
from distq.checkpoint.provenance import read_provenance
from distq.checkpoint.upload import Uploaded
from distq.events import amount

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 360, 70, 40, 30, 50

Reports = dict[str, dict[str, Any]]  # by the size's name


def write(folders: dict[str, Path], published: Mapping[str, Uploaded]) -> None:
    """By each size's name, its finished folder, and its repository if it has one by now.

    The sizes have been scored on one text.
    """
    made = {name: record.report for name, f in folders.items() if (record := read_provenance(f))}
    made = dict(sorted(made.items(), key=lambda item: item[1]["size_bytes"]))
    plot = _plot(made).encode()
    for name, folder in folders.items():
        # Those who can read a public card would find nothing at a private repository.
        sees_all = name in published and published[name].visibility == "private"
        links = {
            other: f"https://huggingface.co/{one.repository}"
            for other, one in published.items()
            if other != name and (sees_all or one.visibility != "private")
        }
        writer.rewrite(folder / card.PLOT, plot)
        body = f"{_table(made, name, links)}\n\n![KL against size]({card.PLOT})"
        card.set_section(folder, card.SIZES, body)
    writer.rewrite(next(iter(folders.values())).parent / card.PLOT, plot)


def _table(made: Reports, own: str, links: dict[str, str]) -> str:
    rows = [
        (
            f"[{name}]({links[name]})" if name in links else f"**{name}**" if name == own else name,
            amount(one["size_bytes"]),
            f"{one['bits_per_weight']:.2f}",
            f"{one['quality']['kl']:.4f}",
            f"{one['quality']['top1_agreement']:.1%}",
            next((f"{fit['memory_gb']} GB" for fit in one.get("fits", ())), "-"),
        )
        for name, one in made.items()
    ]
    headings = ["size", "files", "bits per weight", "mean KL", "same top token", "smallest Mac"]
    return card.table(headings, rows) + "\n\nAll are scored on the same held-out text."


def _plot(made: Reports) -> str:
    """KL on a logarithmic axis, against size from zero."""
    points = {
        n: (one["size_bytes"], math.log10(max(one["quality"]["kl"], 1e-6)))
        for n, one in made.items()
    }
    largest = 1.1 * max(size for size, _ in points.values())
    low = math.floor(min(kl for _, kl in points.values()))
    high = max(math.ceil(max(kl for _, kl in points.values())), low + 1)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def at(size: float, power: float) -> tuple[int, int]:
        down = (high - power) / (high - low)
        return round(_LEFT + size / largest * (right - _LEFT)), round(_TOP + down * (bottom - _TOP))

    def text(x: float, y: float, words: str, anchor: str) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for power in range(low, high + 1):
        y = at(0, power)[1]
        shapes += [
            f'<path d="M{_LEFT} {y}H{right}" stroke="#ddd"/>',
            text(_LEFT - 8, y + 4, f"{10.0**power:g}", "end"),
        ]
    line = " ".join("{},{}".format(*at(*point)) for point in points.values())
    shapes.append(f'<polyline points="{line}" fill="none" stroke="#2563eb" stroke-width="2"/>')
    for name, point in points.items():
        x, y = at(*point)
        shapes += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="#2563eb"/>',
            text(x + 7, y - 7, name, "start"),
        ]
    shapes += [
        text(
            at(largest * n / 4, 0)[0], bottom + 20, amount(largest * n / 4) if n else "0", "middle"
        )
        for n in range(5)
    ]
    shapes += [
        text(8, 16, "mean KL from the source (lower is better)", "start"),
        text((_LEFT + right) / 2, _HEIGHT - 8, "size", "middle"),
    ]
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
