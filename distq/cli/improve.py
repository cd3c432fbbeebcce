"""Train a finished checkpoint to match its source, for as long as you like."""

import argparse
import functools
from dataclasses import asdict
from typing import TYPE_CHECKING

from distq.cli.flags import Flags, add_json, add_timeout, fill
from distq.cli.job_flags import add_data_flags, add_memory_flag
from distq.settings.improve import ImproveSettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=functools.partial(fill, ImproveSettings))
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or a hub id")
    job = Flags(parser, ImproveSettings, "job")
    job.value("time", str, "TIME", "how long in all, as in 8h; give more to carry on")
    about = "the folder to write (default: CHECKPOINT-improved); CHECKPOINT itself replaces it"
    job.value("mlx_path", str, "OUT", about)
    job.value("source", str, "MODEL", "what it was made from (default: as CHECKPOINT records)")
    job.value("revision", str, "REV", "the source's branch, tag or commit")
    job.value("report", str, "FILE.html", "write held-out KL against time as a page")
    job.switch("overwrite", "replace another model in OUT")
    job.switch("dry_run", "print the plan and stop, without fetching weights")
    job.value("plan_for", str, "MACS", "with --dry-run: other Macs, as in 'm4-max:64GB x4'")
    job.trust_remote_code()

    data = Flags(parser, ImproveSettings, "text")
    add_data_flags(data, "a mix of prose, code and other kinds")
    data.value("sequence_length", int, "N", "tokens a window (default: 512)")
    data.value("batch_size", int, "N", "windows a step")
    data.value("seed", int, "N", "decides the text")

    machines = Flags(parser, ImproveSettings, "machines")
    add_memory_flag(machines)
    machines.value("work_dir", str, "DIR", "for what memory cannot hold (default: TMPDIR)")
    add_timeout(parser)
    add_json(parser)


def run(settings: ImproveSettings, cluster: "Cluster", display: "Display") -> int:
    from distq import improvement
    from distq.cli import results

    if settings.dry_run:
        display.document(asdict(improvement.dry_run(settings, cluster, display)))
        return 0
    made = improvement.improve(settings, cluster, display)
    results.show_improved(display, made)
    display.document(asdict(made))
    return 0
