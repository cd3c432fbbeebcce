"""One checkpoint that a job makes."""

from dataclasses import dataclass

from distq.evaluate.baseline import Baseline
from distq.evaluate.quality import Quality
from distq.evaluate.scores import Scores
from distq.events import Listener
from distq.plan.planning import Plan
from distq.run.journal import Journal


@dataclass(frozen=True)
class Output:
    """A checkpoint being made: its plan, the journal of its steps, and who hears of them."""

    plan: Plan
    journal: Journal
    report: Listener


@dataclass(frozen=True)
class Finished:
    """parts: the journal's entries that hold the model. quality: its score on held-out windows."""

    plan: Plan
    parts: list[str]
    quality: Quality
    baseline: Baseline | None
    scores: Scores
