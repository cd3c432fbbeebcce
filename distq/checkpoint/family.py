"""The sizes of one model side by side: a table and a plot, on each one's card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distq.checkpoint import card, plot, writer
from distq.checkpoint.provenance import read_provenance
from distq.checkpoint.upload import Uploaded
from distq.events import amount

Reports = dict[str, dict[str, Any]]  # by the size's name


def write(folders: dict[str, Path], published: Mapping[str, Uploaded]) -> None:
    """By each size's name, its finished folder, and its repository if it has one by now.

    The sizes have been scored on one text.
    """
    made = {name: record.report for name, f in folders.items() if (record := read_provenance(f))}
    made = dict(sorted(made.items(), key=lambda item: item[1]["size_bytes"]))
    picture = _plot(made).encode()
    for name, folder in folders.items():
        # Those who can read a public card would find nothing at a private repository.
        sees_all = name in published and published[name].visibility == "private"
        links = {
            other: f"https://huggingface.co/{one.repository}"
            for other, one in published.items()
            if other != name and (sees_all or one.visibility != "private")
        }
        writer.rewrite(folder / card.PLOT, picture)
        body = f"{_table(made, name, links)}\n\n![KL against size]({card.PLOT})"
        card.set_section(folder, card.SIZES, body)
    writer.rewrite(next(iter(folders.values())).parent / card.PLOT, picture)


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
    ours = [(one["size_bytes"], one["quality"]["kl"], name) for name, one in made.items()]
    return plot.svg({"": ours}, "size", amount)
