"""Lines of KL, as a picture that needs no library, font or script."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from xml.sax.saxutils import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 360, 70, 40, 45, 50
_COLOURS = ("#2563eb", "#c2410c", "#15803d", "#7e22ce")
_LEAST_KL = 1e-4  # anything less is drawn here
Mark = tuple[float, float, str]  # its place along the bottom, its KL, and its label


def svg(lines: Mapping[str, Sequence[Mark]], across: str, tick: Callable[[float], str]) -> str:
    """KL on a logarithmic axis. lines: by name. across, tick: the other axis, from zero."""
    lines = {
        name: sorted((x, math.log10(max(kl, _LEAST_KL)), label) for x, kl, label in finite)
        for name, marks in lines.items()
        if (finite := [mark for mark in marks if math.isfinite(mark[1])])
    }
    marks = [mark for line in lines.values() for mark in line] or [(0, 0, "")]
    largest = 1.1 * max(x for x, _, _ in marks) or 1
    low, high = min(kl for _, kl, _ in marks) - 0.05, max(kl for _, kl, _ in marks) + 0.05
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def at(x: float, power: float) -> tuple[int, int]:
        down = (high - power) / (high - low)
        return round(_LEFT + x / largest * (right - _LEFT)), round(_TOP + down * (bottom - _TOP))

    def text(x: float, y: float, words: str, anchor: str, colour: str = "black") -> str:
        return (
            f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
        )

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for kl in _ticks(low, high):
        y = at(0, math.log10(kl))[1]
        shapes += [f'<path d="M{_LEFT} {y}H{right}" stroke="#ddd"/>']
        shapes += [text(_LEFT - 8, y + 4, f"{kl:g}", "end")]
    for number, (name, colour) in enumerate(zip(lines, itertools.cycle(_COLOURS))):
        points = [(*at(x, power), label) for x, power, label in lines[name]]
        path = " ".join(f"{x},{y}" for x, y, _ in points)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for x, y, label in points:
            shapes.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
            shapes += [text(x + 7, y - 7, label, "start", colour)] * bool(label)
        shapes += [text(_LEFT + 8, bottom - 8 - 16 * number, name, "start", colour)] * bool(name)
    for place in (largest * quarter / 4 for quarter in range(5)):
        shapes.append(text(at(place, 0)[0], bottom + 20, tick(place) if place else "0", "middle"))
    shapes += [
        text(8, 16, "mean KL from the source (lower is better)", "start"),
        text((_LEFT + right) / 2, _HEIGHT - 8, across, "middle"),
    ]
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _ticks(low: float, high: float) -> list[float]:
    """Round values between two powers of ten: the coarsest of which there are three."""
    for steps in ([1], [1, 2, 5], range(1, 10), [1 + tenth / 10 for tenth in range(90)]):
        powers = range(math.floor(low), math.ceil(high))
        found = [v for p in powers for s in steps if low <= math.log10(v := s * 10.0**p) <= high]
        if len(found) >= 3:
            break
    return found[:: -(-len(found) // 8) or 1]
