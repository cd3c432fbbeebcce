"""Quantize a tiny random model of each type in mlx-lm, and judge the result in stock mlx-lm."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.sweep.configs import model_types
from benchmarks.sweep.table import kl_cells, split_page, tally, write_table
from benchmarks.sweep.trial import Outcome, Status, try_type

_RESULTS_VERSION = 1


def main(arguments: list[str] | None = None) -> int:
    known = model_types()
    options = _parse(arguments, known)
    outcomes: list[Outcome] = []
    for model_type in dict.fromkeys(options.types or known):
        print(f"{model_type:22}", end="", flush=True)  # first, in case MLX ends the process
        with tempfile.TemporaryDirectory() as folder:
            outcome = try_type(model_type, Path(folder).resolve(), options.metal)
        outcomes.append(outcome)
        figures = " against ".join(filter(None, kl_cells(outcome)))
        print(outcome.status, figures, f"({outcome.cpu_seconds:.1f} s)", outcome.reason, flush=True)
        if options.results:
            _save(options.results, outcomes)
    if options.write:
        write_table(options.write, outcomes, known)
    statuses = [outcome.status for outcome in outcomes]
    print(tally(statuses))
    return int(Status.FAILED in statuses)


def _parse(arguments: list[str] | None, known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=known, metavar="TYPE", help="default: all")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--metal", action="store_true", help="only run each Metal branch, emulated")
    only.add_argument("--write", type=Path, metavar="PAGE", help="update this page's table")
    parser.add_argument("--results", type=Path, metavar="FILE", help="JSON, with tracebacks")
    options = parser.parse_args(arguments)
    if options.results and (options.results.is_dir() or not options.results.parent.is_dir()):
        parser.error(f"Cannot write {options.results}. Name a file in a folder that exists.")
    try:
        if options.write:
            split_page(options.write)
    except (OSError, ValueError) as error:
        parser.error(f"--write: {error}")
    return options


def _save(file: Path, outcomes: list[Outcome]) -> None:
    types = [dataclasses.asdict(outcome) for outcome in outcomes]
    file.write_text(json.dumps({"version": _RESULTS_VERSION, "types": types}, indent=1))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # it has remarks on nearly every tiny config
    sys.exit(main())
