"""Figures as people read them, in the terminal and on the page. This loads without MLX."""

import math
import re
from typing import TYPE_CHECKING

from distq.events import amount

if TYPE_CHECKING:
    from distq.calibration.corpus import TextIdentity
    from distq.evaluate.baseline import Baseline
    from distq.evaluate.behaviour import Behaviour
    from distq.evaluate.parts import WorstPart
    from distq.evaluate.quality import Quality
    from distq.evaluate.replies import Replies
    from distq.evaluate.report import VerifyReport
    from distq.generate.trial import Trial

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOURS = {"excellent": "green", "good": "green", "degraded": "yellow", "unrated": "yellow"}
ABSENT = "-"


def printable(text: str) -> str:
    """A user's or a model's text, with control codes spelled out so no terminal obeys them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """So that a name or an answer cannot pass for a row of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def stored_size(count: int, bits_per_weight: float) -> str:
    return f"{amount(count)}, {bits_per_weight:.2f} bits per weight"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def identity(text: "TextIdentity") -> str:
    return f"{text.name}, {text.tokens:,} tokens, sha256 {text.sha256[:12]}"


def source_facts(report: "VerifyReport") -> str:
    """To follow its name."""
    revision = f"revision {report.source_revision[:12]}" if report.source_revision else "a folder"
    size = f", {amount(report.source_size_bytes)}" if report.source_size_bytes else ""
    return f" ({revision}{size})"


def computed(trial: "Trial") -> str:
    return f" (in {trial.dtype})" if trial.dtype else ""


def figure(value: float, form: str) -> str:
    if not math.isfinite(value):
        return ABSENT
    return format(value, form if value < 1e6 else ".2e")


def perplexity(value: float, error: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return figure(value, ".2f") + (f" ± {figure(error, '.2f')}" if math.isfinite(error) else "")


def source_perplexity(quality: "Quality") -> str:
    return perplexity(quality.source_perplexity, quality.source_perplexity_error)


def figures(quality: "Quality", compared: bool) -> dict[str, str]:
    """By heading. compared: with a source."""
    found = {"Perplexity": perplexity(quality.perplexity, quality.perplexity_error)}
    if compared:
        found |= {
            "Ratio": figure(quality.perplexity_ratio, ".3f"),
            "Mean KL": figure(quality.kl, ".4f"),
            "Median": figure(quality.kl_median, ".4f"),
            "99%": figure(quality.kl_p99, ".3f"),
            "Max": figure(quality.kl_max, ".3f"),
            "Top-1": figure(quality.top1_agreement, ".1%"),
            "Top-5": figure(quality.top5_agreement, ".1%"),
        }
    return found


def columns(report: "VerifyReport") -> dict[str, str]:
    """A checkpoint's row in a side-by-side table, by heading."""
    return {
        "Checkpoint": one_line(report.checkpoint),
        "Size": amount(report.size_bytes),
        "Bits": f"{report.bits_per_weight:.2f}",
        **figures(report.quality, report.source is not None),
        **({"Same replies": f"{r.same / r.count:.0%}"} if (r := report.quality.replies) else {}),
        "Verdict": report.quality.verdict + (", failed" if report.failures else ""),
    }


def baseline(plain: "Baseline") -> str:
    size = stored_size(plain.size_bytes, plain.bits_per_weight)
    return f"KL {figure(plain.kl, '.4f')} at {plain.bits} bits: {size}"


def replies(found: "Replies") -> str:
    same = f"{found.same} of {found.count} as the source's"
    return same + f"; {found.still_right} of its {found.right} right ones" * bool(found.right)


def colour(quality: "Quality", failures: list[str]) -> str:
    return "red" if failures else _COLOURS.get(quality.verdict, "red")


def worst_part(worst: "WorstPart") -> str:
    if not math.isfinite(worst.own):
        return f"{worst.name} stands out: its output is not finite"
    remark = "stands out: its error is" if worst.stands_out else "has an error of"
    return f"{worst.name} {remark} {worst.own:.3g}, and the others' median is {worst.median:.3g}"


def routing_rows(report: "VerifyReport") -> list[tuple[str, str]]:
    alike = [part.routing for part in report.parts if part.routing is not None]
    words = f"{sum(alike) / max(len(alike), 1):.1%} of the source's choices"
    return [("Same experts", words)] if alike else []


def behaviour_rows(found: "Behaviour | None") -> list[tuple[str, str]]:
    if found is None:
        return []
    rows = []
    if found.exchanges:
        calls = (
            f"of {found.tool_calls}, {found.tools_parsed:.0%} parse, {found.tools_same_name:.0%} "
            f"name the same tool, and {found.tools_same:.0%} have the same arguments too"
        )
        rows += [
            (
                "Same answers",
                f"for a mean of {found.same_tokens:.1f} tokens; {found.identical:.0%} wholly",
            ),
            ("Unended answers", figure(found.unended, ".0%")),
            ("Looping answers", figure(found.looping, ".0%")),
            ("Tool calls", calls if found.tool_calls else "not judged: the source makes none"),
        ]
    stretches = (f"{figure(one.kl, '.4f')} to {one.stop:,}" for one in found.kl_by_position)
    return rows + [("KL by position", ", ".join(stretches))] * bool(found.kl_by_position)
