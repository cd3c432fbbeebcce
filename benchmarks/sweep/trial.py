"""Put one model type through the sweep."""

import dataclasses
import enum
import time
import traceback
from pathlib import Path

import mlx.core as mx
import numpy as np

from benchmarks.sweep import metal, stock
from benchmarks.sweep.batches import change_in_a_batch
from benchmarks.sweep.folds import fold_at_random
from benchmarks.sweep.sources import save_source
from distq.backend.kernels import fast_kernels
from distq.cluster import Cluster
from distq.commands import quantize
from distq.errors import DistqError, first_line
from distq.events import BlockDone, Event, Notice
from distq.settings import QuantizeSettings
from tests import tiny

_JOB = {"bits": 3, "group_size": 32, "num_samples": 16, "sequence_length": stock.WINDOW}
_PRESETS = {"balanced": {"tesseraq_steps": 4, "awq": True}, "nearest": {}}
_EMULATED = {"num_samples": 1, "sequence_length": 12, "tesseraq_steps": 1, "distill_steps": 1}
_EMULATED |= dict.fromkeys(("awq", "range_search", "compensation"), False)
_UNSEEN_WINDOWS = 8
_FOLD_TOLERANCE = 1e-4

# Types that stock mlx-lm may be unable to run: a part of its error, and the reason.
# Any other error from a source is a failure, since its tiny config may be what is wrong.
_OBSTACLES = {
    "bitnet": ("No Metal back-end", "its only kernel needs Metal"),
    "muse_spark": ("No Metal back-end", "its fused kernels need Metal"),
    "olmo": ("ai2-olmo", "it exits without the ai2-olmo package, which needs PyTorch"),
}


class Status(enum.StrEnum):
    PASSED = "passed"
    REFUSED = "refused"
    UNRUNNABLE = "mlx-lm cannot run it"
    FAILED = "FAILED"


@dataclasses.dataclass
class Outcome:
    """What a trial found, as far as it got.

    kl: from the source on unseen windows, by preset.
    fold_error: the typical change in a log-probability from folding alone.
    """

    model_type: str
    status: Status = Status.FAILED
    reason: str = ""
    kl: dict[str, float] = dataclasses.field(default_factory=dict)
    folds: list[str] = dataclasses.field(default_factory=list)
    fold_error: float | None = None
    notices: list[str] = dataclasses.field(default_factory=list)
    traceback: str = ""
    cpu_seconds: float = 0.0


def try_type(model_type: str, folder: Path, emulated: bool = False) -> Outcome:
    """Works in `folder`. Whatever goes wrong is in the outcome, not raised."""
    trial, started = _Trial(Outcome(model_type), folder), time.process_time()
    outcome = trial.outcome
    try:
        trial.run_emulated() if emulated else trial.run()
        outcome.status = Status.PASSED
    except (Exception, SystemExit) as error:
        outcome.status, reason = trial.explain(error)
        outcome.reason = reason.replace(str(trial.source), model_type).replace(f"{folder}/", "")
        outcome.traceback = traceback.format_exc()
    outcome.cpu_seconds = round(time.process_time() - started, 2)
    return outcome


class _Trial:
    def __init__(self, outcome: Outcome, folder: Path) -> None:
        self.outcome, self.folder, self.source = outcome, folder, folder / "source"
        self.stage = "source"
        self.work_began = False

    def run(self) -> None:
        outcome = self.outcome
        model, tokenizer = stock.load(save_source(self.source, outcome.model_type))
        windows = stock.unseen_windows(tokenizer, _UNSEEN_WINDOWS)
        expected = stock.predict(model, windows)
        _require(np.isfinite(expected).all(), "logits are not finite")

        for preset in _PRESETS:
            self.stage = preset
            output = self._quantize(preset)
            self.stage = f"{preset} in mlx-lm"
            found = stock.predict(stock.load(output)[0], windows)
            outcome.kl[preset] = stock.mean_kl(expected, found)

        self.stage = "folding"
        with fast_kernels():
            weights, outcome.folds = fold_at_random(self.source, windows[0])
            mx.eval(weights)
        model.load_weights(list(weights.items()))
        outcome.fold_error = stock.typical_change(expected, stock.predict(model, windows))
        _require(outcome.fold_error < _FOLD_TOLERANCE, f"logits move by {outcome.fold_error:.2g}")

        self.stage = "batches"
        change = change_in_a_batch(self.source, np.asarray(windows[:4]))
        _require(change < _FOLD_TOLERANCE, f"logits move by {change:.2g}")

        self.stage = "quality"
        # Beating a baseline that is itself broken would prove nothing.
        unrelated = stock.mean_kl(expected, np.roll(expected, 1, axis=0))
        _require(outcome.kl["nearest"] < 0.75 * unrelated, "nearest is unlike the source")
        _require(outcome.kl["balanced"] < outcome.kl["nearest"], "balanced is behind nearest")

    def run_emulated(self) -> None:
        """Every stage that takes a gradient must run. The values mean nothing."""
        save_source(self.source, self.outcome.model_type)
        self.stage, before = "balanced", len(metal.launches)
        self._quantize("balanced", **_EMULATED)
        self.outcome.reason = ", ".join(sorted(set(metal.launches[before:])))

    def explain(self, error: BaseException) -> tuple[Status, str]:
        sign, obstacle = _OBSTACLES.get(self.outcome.model_type, (None, ""))
        if self.stage == "source" and sign is not None and sign in str(error):
            return Status.UNRUNNABLE, obstacle
        untouched = not self.work_began and not (self.folder / "balanced").exists()
        if self.stage == "balanced" and isinstance(error, DistqError) and untouched:
            return Status.REFUSED, first_line(error)
        kind = "" if isinstance(error, _Shortfall) else f"{type(error).__name__}: "
        return Status.FAILED, f"{self.stage}: {kind}{first_line(error)}"

    def _quantize(self, preset: str, **changes: object) -> Path:
        text, output = self.folder / "text.txt", self.folder / preset
        text.write_text(tiny.prose(2000, seed=0))
        paths = {"model": str(self.source), "mlx_path": str(output), "data": str(text)}
        settings = QuantizeSettings(preset=preset, **paths, **_JOB | _PRESETS[preset] | changes)
        with fast_kernels():
            quantize(settings, Cluster(), self._listen)
        return output

    def _listen(self, event: Event) -> None:
        self.work_began |= isinstance(event, BlockDone)
        if isinstance(event, Notice) and event.text not in self.outcome.notices:
            self.outcome.notices.append(event.text)


class _Shortfall(Exception):
    """Everything ran, but a result is not good enough."""


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise _Shortfall(complaint)
