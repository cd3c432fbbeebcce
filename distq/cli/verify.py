"""Measure what one checkpoint or several have lost against their source."""

import argparse
import dataclasses
import functools
from typing import TYPE_CHECKING

from distq.cli.flags import Flags, add_json, add_timeout, fill
from distq.cli.job_flags import add_data_flags, add_gate_flags, add_memory_flag
from distq.settings import VerifySettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=functools.partial(fill, VerifySettings))
    parser.add_argument("checkpoint", metavar="OUT", help="a folder, a hub id or a .gguf file")
    parser.add_argument("others", metavar="OTHER", nargs="*", default=[], help="more, side by side")
    source = Flags(parser, VerifySettings, "source")
    source.value("source", str, "MODEL", "the model to compare with (default: as OUT records)")
    source.value("revision", str, "REV", "the source's branch, tag or commit")
    source.switch("no_source", "measure perplexity alone, even if OUT records its source")
    source.trust_remote_code()

    data = Flags(parser, VerifySettings, "text")
    add_data_flags(data, "wikitext")
    data.value("num_samples", int, "N", "windows to score (default: 32, or all of --data wikitext)")
    data.value("sequence_length", int, "N", "tokens a window (default: 512, or 2048 of wikitext)")
    data.value("seed", int, "N", "decides the text of --data self")
    add_gate_flags(Flags(parser, VerifySettings, "checks"))
    add_memory_flag(Flags(parser, VerifySettings, "machines"))
    add_timeout(parser)
    add_json(parser)


def run(settings: VerifySettings, cluster: "Cluster", display: "Display") -> int:
    from distq.cli import results
    from distq.evaluate import page
    from distq.verification import compare

    reports = compare(settings, cluster, display)
    documents = [dataclasses.asdict(report) for report in reports]
    try:
        cluster.lead(lambda: page.write(settings.report, reports, display))
    finally:  # a full disk must not cost the figures
        if settings.others:
            results.show_several(display, reports)
            display.document({"checkpoints": documents})
        else:
            results.show_one(display, reports[0])
            display.document(documents[0])
    return max(report.exit_status for report in reports)
