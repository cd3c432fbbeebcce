"""Turn a Hugging Face model into a quantized MLX checkpoint."""

import argparse
import dataclasses
import functools
import time
from typing import TYPE_CHECKING

from distq.cli.flags import add_json, add_timeout, fill
from distq.cli.job_flags import add_job_flags
from distq.evaluate import wording
from distq.settings import QuantizeSettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=functools.partial(fill, QuantizeSettings))
    add_job_flags(parser)
    add_timeout(parser)
    add_json(parser)


def run(settings: QuantizeSettings, cluster: "Cluster", display: "Display") -> int:
    from distq.cli import results
    from distq.evaluate import page
    from distq.job import dry_run, quantize

    if settings.dry_run:
        plan = dry_run(settings, cluster, display)
        display.document({"source": settings.model, **dataclasses.asdict(plan)})
        plan.require_disk_space()
        return 0
    started = time.monotonic()
    report, review = quantize(settings, cluster, display)
    generation = review.generation if settings.asks_for_checks else None
    seconds = time.monotonic() - started
    rows = [
        ("Checkpoint", settings.mlx_path),
        ("Size", wording.stored_size(report.size_bytes, report.bits_per_weight)),
        ("Time", wording.duration(seconds)),
        ("Held-out text", wording.identity(report.held_out)),
        *results.quality_rows(report.quality, compared=True),
        *(results.generation_rows(generation) if generation else ()),
    ]
    document = {
        "checkpoint": settings.mlx_path,
        "source": settings.model,
        "ranks": cluster.size,
        "seconds": round(seconds, 1),
        **dataclasses.asdict(report),
        "failures": review.failures,
        "generation": generation and dataclasses.asdict(generation),
    }
    try:
        cluster.lead(lambda: page.write(settings.report, [review], display, held_out=True))
    finally:  # a full disk must not cost the figures
        results.conclude(display, rows, report.quality, review.failures)
        display.document(document)
    return review.exit_status
