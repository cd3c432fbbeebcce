"""What a finished job says of itself: `--json` prints it, and the checkpoint keeps it."""

from dataclasses import dataclass
from typing import Any

from distq.calibration.corpus import Corpus, TextIdentity
from distq.evaluate.quality import Quality
from distq.events import BlockDone
from distq.plan.macs import Fit
from distq.run.size import Size
from distq.settings import Precision, QuantizeSettings, Recipe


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

    @staticmethod
    def of(settings: QuantizeSettings, size: Size, corpus: Corpus) -> "QuantizeReport":
        """What is stored is filled in as the checkpoint is written."""
        plan, quality, blocks = size.plan, size.scores, size.blocks
        assert quality is not None
        return QuantizeReport(
            preset=settings.preset,
            recipe=plan.recipe,
            precision=plan.precisions.commonest,
            dtype=plan.precisions.dtype,
            seed=settings.seed,
            size_bytes=0,
            bits_per_weight=0,
            layer_notes=plan.precisions.notes,
            calibration=corpus.identity(plan.train) if plan.train else None,
            held_out=corpus.identity(plan.held_out),
            quality=quality,
            blocks=blocks,
            fits=[],
        )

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
        }
        return QuantizeReport(**stored | nested)
