"""The `distq` command: flags in, an exit status out. MLX loads only once there is work."""

import argparse
import contextlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

import distq
from distq import backend
from distq.cli import doctor, export, generate, improve, launch, quantize, status, verify
from distq.cli.flags import Parser, early_timeout
from distq.cli.remarks import remark
from distq.errors import DistqError, UsageError, paths_explained
from distq.events import Notice
from distq.settings import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from distq.cluster import Cluster

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    # Advice about PyTorch, which distq does not use.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not have every character
        sys.stdout.reconfigure(errors="backslashreplace")
    cluster = None
    try:
        # Ranks join before they parse, so that a wrong flag is reported once.
        if "OMPI_COMM_WORLD_SIZE" in os.environ:
            cluster = _join(early_timeout(arguments))
        options = _parser().parse_args(arguments)
        if options.command is launch:
            if cluster is not None:
                raise UsageError("distq launch starts mpirun itself. Run it without mpirun.")
            with paths_explained():
                return launch.start(options)
        if options.command is status:
            with paths_explained():
                return status.show(options)
        if options.command in (quantize, improve, verify, doctor):
            backend.ask_for_exact_products()
        settings = options.read_settings(options)
        cluster = cluster or _join(DEFAULT_TIMEOUT)
        code = _run(options, settings, cluster, sys.argv[1:] if arguments is None else arguments)
    except SystemExit as stop:  # --help and --version
        code = int(stop.code or 0)
    except DistqError as error:
        code = _fail(cluster, f"error: {error}", error.exit_status)
    except KeyboardInterrupt:
        code = _fail(cluster, "interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = _fail(cluster, "error: the output was closed", 1)
    except Exception:
        code = _fail(cluster, f"unexpected error; please report it:\n{traceback.format_exc()}", 1)
    if cluster is not None:
        cluster.leave()
    return code


@paths_explained()
def _run(
    options: argparse.Namespace, settings: object, cluster: "Cluster", words: Sequence[str]
) -> int:
    from distq.backend.awake import keep_awake
    from distq.backend.kernels import fast_kernels
    from distq.cli.display import Display
    from distq.cluster.members import require_same_versions
    from distq.run import log

    log.invocation[:] = words
    # An exported function keeps MLX's own operations, not this CPU's stand-ins.
    kernels = contextlib.nullcontext() if options.command is export else fast_kernels()
    with Display(cluster, getattr(options, "json", False)) as display, kernels:
        if options.command is not doctor:  # which reports these in its own way
            require_same_versions(cluster.members)
            for warning in filter(None, [backend.prepare(), keep_awake()]):
                display.warn(warning)
        for notice in getattr(options, "notices", ()):
            display(Notice(notice))
        return int(options.command.run(settings, cluster, display))


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="distq", description="Quantize language models for MLX, on one Mac or many."
    )
    parser.add_argument("--version", action="version", version=f"distq {distq.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (quantize, improve, verify, status, generate, export, launch, doctor):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.formatter_class = argparse.RawDescriptionHelpFormatter
        command.add_flags(subparser)
        subparser.set_defaults(command=command)
    return parser


def _join(timeout: float) -> "Cluster":
    backend.prepare()
    from distq.backend import device
    from distq.cluster import join

    device.keep_freed_buffers()
    return join(timeout)


def _fail(cluster: "Cluster | None", message: str, status: int) -> int:
    """Say it once if every rank failed; otherwise name this rank and end the others."""
    if cluster is None or cluster.all_fail_too():
        if cluster is None or cluster.rank == 0:
            remark(f"distq: {message}")
        return status
    where = f"{cluster.name_of(cluster.rank)}, at {cluster.activity}"
    remark(f"distq: {where}: {message}")
    cluster.abort(status)
    return status
