"""The support table, between two markers in a Markdown page."""

import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from benchmarks.sweep.trial import Outcome, Status

START, END = "<!-- sweep:start -->", "<!-- sweep:end -->"
_HEADER = ["| Type | Result | KL | KL of `nearest` | Folds, or the reason |", "|---" * 5 + "|"]


def split_page(page: Path) -> tuple[str, str, str]:
    """The text before the table, the table, and the text after it."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    table, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} has no place for the table. Add {START} and then {END}.")
    return before, table, after


def write_table(page: Path, outcomes: list[Outcome], types: list[str]) -> None:
    """Replace these outcomes' rows. The rest of `types` keep the rows that they have."""
    before, table, after = split_page(page)
    rows = {found[1]: found[0] for found in re.finditer(r"^\| `(.+?)` \|.*", table, re.MULTILINE)}
    rows |= {outcome.model_type: _row(outcome) for outcome in outcomes}
    kept = [rows[name] for name in types if name in rows]
    counts = tally([Status(row.split(" | ")[1]) for row in kept])
    lines = [START, f"With mlx-lm {version('mlx-lm')}. {counts}", "", *_HEADER, *kept, END]
    page.write_text(before + "\n".join(lines) + after, encoding="utf-8")


def tally(statuses: list[Status]) -> str:
    counts = Counter(statuses)
    parts = (f"{status}: {counts[status]}" for status in Status if counts[status])
    return f"Types: {len(statuses)}; {'; '.join(parts)}."


def kl_cells(outcome: Outcome) -> list[str]:
    return [f"{outcome.kl[p]:.3f}" if p in outcome.kl else "" for p in ("balanced", "nearest")]


def _row(outcome: Outcome) -> str:
    remark = re.sub(r"[\\|<*`\[]", r"\\\g<0>", outcome.reason)
    remark = remark or " ".join(f"`{fold}`" for fold in outcome.folds) or "none"
    cells = [f"`{outcome.model_type}`", outcome.status, *kl_cells(outcome), remark]
    return f"| {' | '.join(cells)} |"
