"""What a finished job says of itself: `--json` prints it, and the checkpoint keeps it."""

import math
from dataclasses import dataclass
from typing import Any

from distq.calibration.corpus import TextIdentity
from distq.evaluate.baseline import Baseline
from distq.evaluate.quality import Quality
from distq.evaluate.report import Findings
from distq.evaluate.storage import stored_layers
from distq.events import BlockDone
from distq.plan.macs import Fit
from distq.settings import Precision, QuantizeSettings, Recipe
from distq.sources.locating import locate


@dataclass(frozen=True)
class QuantizeReport:
    """precision: that of most weights. layer_notes: by path, where widths forced a change."""

    preset: str
    recipe: Recipe
    precision: Precision
    dtype: str
    seed: int
    size_bytes: int
    bits_per_weight: float
    layer_notes: dict[str, str]
    calibration: TextIdentity | None
    held_out: TextIdentity
    quality: Quality
    blocks: list[BlockDone]
    fits: list[Fit]
    baseline: Baseline | None

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "QuantizeReport":
        nested: dict[str, Any] = {
            "recipe": Recipe(**stored["recipe"]),
            "precision": Precision(**stored["precision"]),
            "calibration": stored["calibration"] and TextIdentity(**stored["calibration"]),
            "held_out": TextIdentity(**stored["held_out"]),
            "quality": Quality.from_json(stored["quality"]),
            "blocks": [BlockDone(**block) for block in stored["blocks"]],
            "fits": [Fit(**fit) for fit in stored.get("fits", ())],
            "baseline": stored.get("baseline") and Baseline(**_with_nans(stored["baseline"])),
        }
        return QuantizeReport(**stored | nested)

    def findings(self, settings: QuantizeSettings) -> Findings:
        """The figures in the form that a review takes. Only a page needs the layers."""
        folder, trusted = settings.mlx_path, settings.trust_remote_code
        return Findings(
            checkpoint=folder,
            source=settings.model,
            size_bytes=self.size_bytes,
            bits_per_weight=self.bits_per_weight,
            dtype=self.dtype,
            text=self.held_out,
            why_this_text="It was held out: no weight was fitted to it.",
            quality=self.quality,
            blocks=self.blocks,
            baseline=self.baseline,
            layers=stored_layers(locate(folder), trusted) if settings.report else [],
        )


def _with_nans(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in stored.items()}
