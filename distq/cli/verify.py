"""Measure what a checkpoint has lost against its source."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from distq.cli import text
from distq.cli.data_flags import add_data_flags
from distq.cli.flags import Flags, add_json, add_timeout, fill
from distq.settings import VerifySettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="OUT", help="a folder or a hub id")
    source = Flags(parser, VerifySettings, "source")
    source.value("source", str, "MODEL", "the model to compare with (default: as OUT records)")
    source.value("revision", str, "REV", "the source's branch, tag or commit")
    source.trust_remote_code()

    data = Flags(parser, VerifySettings, "text")
    add_data_flags(data)
    data.value("num_samples", int, "N", "windows to score, spread evenly over the text")
    length = VerifySettings.default_sequence_length
    data.value("sequence_length", int, "N", f"tokens a window (default: {length})")
    data.value("seed", int, "N", "decides the text of --data self")
    add_timeout(parser)
    add_json(parser)


def read_settings(options: argparse.Namespace) -> VerifySettings:
    return fill(VerifySettings, options)


def run(settings: VerifySettings, cluster: "Cluster", display: "Display") -> int:
    from distq.evaluate.verify import verify

    report = verify(settings, cluster, display)
    rows = {
        "Checkpoint": report.checkpoint,
        "Source": report.source,
        "Size": text.stored_size(report.size_bytes, report.bits_per_weight),
        "Text": text.identity(report.text),
    }
    display.conclude(rows, report.quality)
    display.document(dataclasses.asdict(report))
    return report.quality.exit_status
