"""Turn a Hugging Face model into a quantized MLX checkpoint."""

import argparse
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from distq.cli.flags import add_json, add_timeout
from distq.cli.job_flags import add_job_flags, read_job
from distq.evaluate import wording
from distq.settings import QuantizeSettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster

_EXAMPLES = """examples:
  # The best checkpoint at the size of 4 bits a weight
  distq quantize -m Qwen/Qwen3-8B --mlx-path Qwen3-8B-4bit

  # The best that a Mac of 24 GB runs, made overnight
  distq quantize -m Qwen/Qwen3-32B --fit 24GB --time 8h --mlx-path Qwen3-32B

  # Three sizes of your fine-tune, judged on your own chats
  distq quantize -m BASE --adapter-path adapters --data chats.jsonl \\
    --bits 2,3,4 --mlx-path models"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL [FLAG ...]"
    parser.description = f"{parser.description}\n\n{_EXAMPLES}"
    parser.set_defaults(read_settings=read_job)
    add_job_flags(parser)
    scripts = parser.add_argument_group("scripts")
    add_timeout(scripts)
    add_json(scripts)


def run(settings: QuantizeSettings, cluster: "Cluster", display: "Display") -> int:
    from distq import commands
    from distq.cli import results
    from distq.evaluate import page
    from distq.plan.planning import require_disk_space

    def document(each: list[dict[str, Any]]) -> None:
        display.document({"checkpoints": each} if settings.sizes else each[0])

    if settings.dry_run:
        plans = commands.dry_run(settings, cluster, display).items()
        document(
            [{"source": settings.model, "checkpoint": out, **asdict(plan)} for out, plan in plans]
        )
        require_disk_space([plan for _, plan in plans])
        return 0
    started = time.monotonic()
    done = commands.quantize(settings, cluster, display)
    seconds, reviews = time.monotonic() - started, [result.review for result in done]
    each = [
        {
            "checkpoint": result.review.checkpoint,
            "source": settings.model,
            "ranks": cluster.size,
            "seconds": round(seconds, 1),
            **asdict(result.made),
            "failures": result.review.failures,
            "generation": asdict(result.review.generation) if settings.asks_for_checks else None,
            "behaviour": result.review.behaviour and asdict(result.review.behaviour),
            "uploaded_to": None,
            "visibility": None,
        }
        for result in done
    ]
    try:
        cluster.lead(lambda: page.write(settings.report, reviews, display, held_out=True))
        uploads = commands.upload_those_that_passed(settings, done, cluster, display)
        for facts, one in zip(each, uploads, strict=True):
            facts |= {"uploaded_to": one.repository, "visibility": one.visibility} if one else {}
    finally:  # neither a full disk nor the network must cost the figures
        rows = [("Time", wording.duration(seconds))]
        rows += [("Uploaded to", _where(facts)) for facts in each if facts["uploaded_to"]]
        rows += results.uses(reviews, done[0].source.loader)
        if settings.sizes:
            results.show_several(display, reviews, rows)
        else:
            results.show_job(display, done[0].made, reviews[0], rows, settings.asks_for_checks)
        document(each)
    return max(review.exit_status for review in reviews)


def _where(facts: dict[str, Any]) -> str:
    how = "; its settings on the Hub can make it public" * (facts["visibility"] == "private")
    return f"{facts['uploaded_to']}, which is {facts['visibility']}{how}"
