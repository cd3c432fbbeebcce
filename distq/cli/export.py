"""Write a checkpoint as one MLX function, which the C++ runner runs without Python."""

import argparse
import functools
from typing import TYPE_CHECKING

from distq.cli.flags import Flags, add_json, fill
from distq.errors import UsageError
from distq.events import amount
from distq.settings.export import ExportSettings

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=functools.partial(fill, ExportSettings))
    parser.add_argument("checkpoint", metavar="OUT", help="a folder or a hub id")
    flags = Flags(parser, ExportSettings, "export")
    flags.value("output", str, "FILE", "the file to write (default: OUT.mlxfn)", "-o")
    flags.value("dtype", str, "TYPE", "bfloat16, float16 or float32 (default: the checkpoint's)")
    flags.switch("overwrite", "replace the file, once the new one is complete")
    flags.trust_remote_code()
    add_json(parser)


def run(settings: ExportSettings, cluster: "Cluster", display: "Display") -> int:
    if cluster.size > 1:
        raise UsageError("distq export runs on one machine. Start it without mpirun.")
    from distq.export.function import export

    file = export(settings, display)
    size = file.stat().st_size
    display.say(f"Wrote {file}, {amount(size)}")
    display.document({"checkpoint": settings.checkpoint, "file": str(file), "size_bytes": size})
    return 0
