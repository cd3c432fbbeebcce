"""A checkpoint's figures in the terminal: one in full, or several side by side."""

import shlex
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from distq.cli.display import Display
from distq.evaluate import wording
from distq.evaluate.quality import Quality, too_few_tokens, verdict_line
from distq.evaluate.report import VerifyReport
from distq.evaluate.review import NOT_ASKED
from distq.evaluate.wording import one_line
from distq.events import amount
from distq.generate.trial import Trial
from distq.plan import macs
from distq.run.report import QuantizeReport
from distq.training.result import Improved

Row = tuple[str, str]

_COLUMNS = ("Size", "Bits", "Mean KL", "Top-1", "Same replies", "Verdict")
_WIDTH = 80
_STYLES = {"Failed": "red", "Problem": "yellow", "Warning": "yellow"}


def show_one(display: Display, report: VerifyReport) -> None:
    rows = [
        ("Checkpoint", report.checkpoint),
        ("Source", report.source + wording.source_facts(report) if report.source else "none"),
        ("Size", wording.stored_size(report.size_bytes, report.bits_per_weight)),
        ("Text", wording.identity(report.text)),
        *quality_rows(report.quality, report.source is not None),
        *_findings(report),
    ]
    conclude(display, rows, report.quality, report.failures)


def show_job(
    display: Display, made: QuantizeReport, review: VerifyReport, more: list[Row], checked: bool
) -> None:
    rows = [
        ("Checkpoint", review.checkpoint),
        ("Size", wording.stored_size(made.size_bytes, made.bits_per_weight)),
        *([("Fits", macs.in_words(made.fits))] if made.fits else []),
        ("Held-out text", wording.identity(made.held_out)),
        *quality_rows(made.quality, compared=True),
        *([("mlx_lm.convert", wording.baseline(made.baseline))] if made.baseline else []),
        *(generation_rows(review.generation) if checked else ()),
        *wording.behaviour_rows(review.behaviour),
        *more,
    ]
    conclude(display, rows, made.quality, review.failures)


def show_improved(display: Display, made: Improved) -> None:
    gain = 1 - made.quality.kl / max(made.kl_before, 1e-12)
    has_gained = any(point.kept for point in made.curve[1:])
    causes = ["rounding again"] * made.rounded_again + [f"{made.tokens:,} tokens"] * bool(
        made.tokens
    )
    trained = f"{' and '.join(causes)} took {gain:.1%} off a KL of {made.kl_before:.4f}"
    rows = [
        ("Checkpoint", made.checkpoint),
        ("Time", f"{wording.duration(made.seconds)}; {made.ended}"),
        ("Training", trained if has_gained else "no gain, so the weights are unchanged"),
        ("Held-out text", wording.identity(made.held_out)),
        *quality_rows(made.quality, compared=True),
    ]
    conclude(display, rows, made.quality, [])


def show_several(display: Display, reports: list[VerifyReport], more: Sequence[Row] = ()) -> None:
    for report in reports:
        if rows := [*_findings(report), *(("Failed", failure) for failure in report.failures)]:
            _show(display, [("Checkpoint", report.checkpoint), *rows])
            display.line(Text())
    first = reports[0]
    source = f"{first.source}, perplexity {wording.source_perplexity(first.quality)}"
    text = wording.identity(first.text)
    _show(
        display,
        [
            ("Source", source if first.source else "none"),
            ("Text", text),
            *more,
            *_warning(first.quality),
        ],
    )
    display.line(Text())

    table = [row for report in reports for row in _rows_of(report)]
    names = ["Checkpoint", *(n for n in _COLUMNS if any(n in row for row, _ in table))]
    names[-1:] = ["Perplexity", "Verdict"] if first.source is None else names[-1:]
    table = [({name: row.get(name, "") for name in names}, style) for row, style in table]
    table.insert(0, ({name: name for name in names}, "bold"))
    widths = {name: max(cell_len(row[name]) for row, _ in table) for name in names}
    room = _WIDTH - sum(widths[name] + 2 for name in names[1:])
    widths["Checkpoint"] = min(widths["Checkpoint"], room)
    for row, style in table:
        row |= {"Checkpoint": _end_of(row["Checkpoint"], room)}
        display.line(_aligned(row, widths, "bold" * (style == "bold"), style))


def _end_of(name: str, room: int) -> str:
    """Paths differ at their ends."""
    ends = (name, *(f"…{name[start:]}" for start in range(1, len(name) + 1)))
    return next(end for end in ends if cell_len(end) <= room)


def _rows_of(report: VerifyReport) -> list[tuple[dict[str, str], str]]:
    """Its own row and its baseline's, each with the style of its verdict."""
    rows = [(wording.columns(report), wording.colour(report.quality, report.failures))]
    if plain := report.baseline:
        cells = {"Checkpoint": "  mlx_lm.convert", "Size": amount(plain.size_bytes)}
        cells |= {"Bits": f"{plain.bits_per_weight:.2f}", "Verdict": plain.verdict}
        cells |= {"Mean KL": wording.figure(plain.kl, ".4f")}
        rows.append((cells | {"Top-1": wording.figure(plain.top1_agreement, ".1%")}, ""))
    return rows


def uses(reports: list[VerifyReport], loader: str) -> list[Row]:
    """The commands that run the largest of the checkpoints that passed."""
    if not (passed := [report for report in reports if not report.failures]):
        return []
    name = max(passed, key=lambda report: report.size_bytes).checkpoint
    package, model = loader.replace("-", "_"), shlex.quote(name)
    return [
        ("Chat", f"{package}.chat --model {model}"),
        ("Serve", f"{package}.server --model {model}"),
    ]


def quality_rows(quality: Quality, compared: bool) -> list[Row]:
    shown = wording.figures(quality, compared)
    if not compared:
        return list(shown.items())

    def with_more(first: str, more: dict[str, str]) -> str:
        known = [f"{name} {value}" for name, value in more.items() if value != wording.ABSENT]
        return shown[first] + (f" ({', '.join(known)})" if known else "")

    source = {"source": wording.source_perplexity(quality), "ratio": shown["Ratio"]}
    tail = {"median": shown["Median"], "99th percentile": shown["99%"], "max": shown["Max"]}
    by_text = [f"{kind} {wording.figure(kl, '.4f')}" for kind, kl in quality.kl_by_text.items()]
    return [
        ("Perplexity", with_more("Perplexity", source)),
        ("Mean KL", with_more("Mean KL", tail)),
        *([("KL by text", ", ".join(by_text))] if by_text else []),
        ("Top-1 agreement", with_more("Top-1", {"top-5": shown["Top-5"]})),
        *([("Replies", wording.replies(quality.replies))] if quality.replies else []),
    ]


def generation_rows(trial: Trial) -> list[Row]:
    if trial.skipped is not None:
        return [("Generation", f"Skipped. {trial.skipped}")]
    return [
        ("Generation", f'"{answer.prompt}" -> "{answer.text}"{wording.computed(trial)}')
        for answer in trial.answers
    ]


def conclude(display: Display, rows: list[Row], quality: Quality, failures: list[str]) -> None:
    rows = rows + _warning(quality)
    _show(display, [*rows, *(("Failed", failure) for failure in failures)])
    colour = wording.colour(quality, failures)
    display.row("Verdict", verdict_line(quality, failures), f"bold {colour}")


def _warning(quality: Quality) -> list[Row]:
    return [("Warning", text) for text in [too_few_tokens(quality)] if text]


def _findings(report: VerifyReport) -> list[Row]:
    worst = [("Worst part", wording.worst_part(report.worst_part))] if report.worst_part else []
    problems = [("Problem", problem) for problem in report.problems]
    spoken = generation_rows(report.generation) if report.generation != NOT_ASKED else []
    return [
        *worst,
        *wording.routing_rows(report),
        *spoken,
        *wording.behaviour_rows(report.behaviour),
        *problems,
    ]


def _show(display: Display, rows: list[Row]) -> None:
    for name, value in rows:
        display.row(name, one_line(value), _STYLES.get(name, ""))


def _aligned(row: dict[str, str], widths: dict[str, int], style: str, verdict_style: str) -> Text:
    gaps = {name: " " * (widths[name] - cell_len(cell)) for name, cell in row.items()}
    first, *middle, last = row
    cells = [row[first] + gaps[first], *(gaps[name] + row[name] for name in middle), ""]
    return Text.assemble(("  ".join(cells), style), (row[last], verdict_style))
