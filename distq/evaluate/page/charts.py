"""A report's figures as the bars and cells that the template lays out."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from distq.checkpoint import plot
from distq.evaluate.quality import KL_EDGES
from distq.evaluate.report import VerifyReport
from distq.evaluate.storage import StoredLayer
from distq.evaluate.wording import ABSENT, figure
from distq.events import amount

_MOST_LABELS = 40


@dataclass(frozen=True)
class Bar:
    """height: in percent of the chart's. note: shown under the pointer."""

    label: str
    height: float
    note: str
    marked: bool = False


@dataclass(frozen=True)
class Chart:
    """ticks: the axis's labels, evenly spaced from the top down to zero."""

    bars: list[Bar]
    ticks: list[str]


@dataclass(frozen=True)
class Cell:
    """shade: from 0 to 1."""

    text: str
    shade: float
    note: str
    marked: bool = False


@dataclass(frozen=True)
class Heatmap:
    """A column for each block, and rows by name."""

    columns: list[int]
    rows: dict[str, list[Cell]]


def part_errors(report: VerifyReport, kind: str) -> Chart:
    """kind: a field of `PartError`. A bar that is not finite fills the chart."""
    errors = [getattr(part, kind) for part in report.parts]
    top = _round_up(max(filter(math.isfinite, errors), default=0))
    worst = report.worst_part
    suspect = worst.name if worst and worst.stands_out else None
    every = math.ceil(len(errors) / _MOST_LABELS)
    bars = []
    for block, (part, error) in enumerate(zip(report.parts, errors, strict=True), -1):
        marked, finite = part.name == suspect, math.isfinite(error)
        label = {"embeddings": "E", "head": "H"}.get(part.name)
        label = label or (str(block) if marked or block % every == 0 else "")
        note = f"{part.name}: {format(error, '.3g') if finite else 'not finite'}"
        bars.append(Bar(label, 100 * error / top if finite else 100, note, marked))
    return Chart(bars, [f"{top:g}", f"{top / 2:g}", "0"])


def kl_against_size(reports: list[VerifyReport]) -> str:
    """An SVG picture, with a line for each kind of checkpoint."""
    lines = defaultdict[str, list[plot.Mark]](list)
    for one in reports:
        kind = "GGUF" if one.dtype == "gguf" else "distq" if one.blocks else "other MLX"
        lines[kind].append((one.size_bytes, one.quality.kl, Path(one.checkpoint).name[-24:]))
        if plain := one.baseline:
            lines["mlx_lm.convert"].append((plain.size_bytes, plain.kl, f"{plain.bits}bit"))
    return plot.svg(lines, "size", amount)


def kl_distribution(report: VerifyReport) -> Chart:
    counts = report.quality.kl_histogram
    shares = [100 * count / sum(counts) for count in counts]
    top = _round_up(max(shares))
    edges = [f"{edge:g}" for edge in KL_EDGES]
    labels = [f"< {edge}" for edge in edges] + [f"≥ {edges[-1]}"]
    spans = [labels[0], *map(" to ".join, itertools.pairwise(edges)), labels[-1]]
    bars = [
        Bar(label, 100 * share / top, f"KL {span}: {count:,} tokens, {share:.1f}%")
        for label, span, count, share in zip(labels, spans, counts, shares, strict=True)
    ]
    return Chart(bars, [f"{top:g}%", f"{top / 2:g}%", "0"])


def stage_losses(report: VerifyReport) -> Heatmap:
    """Shades compare the stages of one block, since blocks' losses differ in scale."""
    stages = dict.fromkeys(stage for block in report.blocks for stage in block.losses)
    rows: dict[str, list[Cell]] = {stage: [] for stage in stages}
    for block, stage in itertools.product(report.blocks, stages):
        loss = block.losses.get(stage)
        loss = math.nan if loss is None else loss
        top = max((x for x in block.losses.values() if x and math.isfinite(x)), default=1)
        shade = loss / top if math.isfinite(loss) else 0
        note = f"block {block.index}, {stage}"
        rows[stage].append(Cell(figure(loss, ".2e"), shade, note, stage == block.kept))
    return Heatmap([block.index for block in report.blocks], rows)


def layer_bits(report: VerifyReport) -> Heatmap:
    found = {(x.name, x.block): x for x in report.layers if x.block is not None}
    blocks = sorted({block for _, block in found})
    rows = {
        name: [_bits(found.get((name, block))) for block in blocks]
        for name in dict.fromkeys(name for name, _ in found)
    }
    return Heatmap(blocks, rows)


def precision(layer: StoredLayer) -> str:
    return f"{layer.bits} bits" + (f", in groups of {layer.group_size}" if layer.group_size else "")


def kl_shade(kl: float) -> float:
    """Clear up to 0.1 nats, and full from 3."""
    return min(math.log(max(kl, 0.1) / 0.1, 30), 1)


def parted(text: str, other: str | None) -> tuple[str, str]:
    """What an answer shares with another from its start, and the rest."""
    if other is None:
        return text, ""
    pairs = zip(text, other, strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return text[:shared], text[shared:]


def _bits(layer: StoredLayer | None) -> Cell:
    if layer is None:
        return Cell(ABSENT, 0, "no such layer")
    note = f"block {layer.block}, {layer.name}: {precision(layer)}"
    return Cell(str(layer.bits), min(max((9 - layer.bits) / 7, 0), 1), note)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next((step * power for step in (1, 2, 3, 4, 6, 8) if step * power >= value), 10 * power)
