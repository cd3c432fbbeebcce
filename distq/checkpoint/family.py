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
            *card.size_cells(one | one["quality"]),
            next((f"{fit['memory_gb']} GB" for fit in one.get("fits", ())), "-"),
        )
        for name, one in made.items()
    ]
    rows += [
        (f"`mlx_lm.convert`, {bits} bits", *card.size_cells(one), "")
        for bits, one in _baselines(made).items()
    ]
    figures = card.table(["size", *card.SIZE_HEADINGS, "smallest Mac"], rows)
    return f"{figures}\n\nAll are scored on the same held-out text."


def _plot(made: Reports) -> str:
    ours = [(one["size_bytes"], one["quality"]["kl"], name) for name, one in made.items()]
    plain = [(one["size_bytes"], one["kl"], f"{n}bit") for n, one in _baselines(made).items()]
    lines = {"distq": ours, "mlx_lm.convert": plain}
    finite = {name: [m for m in marks if m[1] is not None] for name, marks in lines.items()}
    return plot.svg(finite, "size", amount)


def _baselines(made: Reports) -> dict[int, dict[str, Any]]:
    return {plain["bits"]: plain for one in made.values() if (plain := one.get("baseline"))}
