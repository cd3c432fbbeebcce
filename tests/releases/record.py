"""Store what a release writes, and its public surface. Run it with that release installed:

cd EMPTY_FOLDER && python -P record.py PATH/TO/tests/releases/COMMIT [--files-only] [JOB'S FLAGS]
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import distq
import distq.cli

INPUTS = Path(__file__).parent / "inputs"
# The recipe, the tables' bits and the windows' length are left to the release's defaults.
JOB = ["quantize", "-m", "source", "--data", "text.txt", "--bits", "3", "--num-samples", "4"]
ASK = ["generate", "-m", "checkpoint", "-p", "dame kilo", "--max-tokens", "4"]
_NAMED_BY_THE_MODEL = ("layers", "layer_notes", "coverage", "seconds_by_stage", "losses")


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return distq.cli.main(list(arguments)), out.getvalue()


def surface():
    """A set of facts, each of which must hold in every later release. Needs a checkpoint here."""
    return sorted({*_flags(), *_names(), *_results()})


def _flags():
    (commands,) = (a for a in distq.cli._parser()._actions if a.choices)
    for command, parser in commands.choices.items():
        for action in parser._actions:
            takes = "no value" if action.nargs == 0 else "a value"
            for name in action.option_strings or [action.dest]:
                yield f"flag: {command} {name} takes {takes}"


def _names():
    from distq.settings import QuantizeSettings, VerifySettings
    from distq.settings.generate import Request

    keywords = {"quantize": QuantizeSettings, "dry_run": QuantizeSettings}
    keywords |= {"verify": VerifySettings, "Model.generate": Request, "load": distq.load}
    for name in distq.__all__:
        yield f"name: {name}"
        if isinstance(kind := getattr(distq, name), type):
            yield from (f"name: {name} is a {base.__name__}" for base in kind.__mro__[1:])
            yield from (f"name: {name}.{m}" for m in vars(kind) if callable(getattr(kind, m, 0)))
            keywords |= {name: kind} if dataclasses.is_dataclass(kind) else {}
    for name, function in keywords.items():
        for place, one in enumerate(inspect.signature(function).parameters.values()):
            yield f"argument: {name}({one.name})"
            if one.kind is not one.KEYWORD_ONLY:
                yield f"argument: {name}({one.name}) at {place}"
            if one.default is not one.empty:
                yield f"argument: {name}({one.name}={one.default!r})"


def _results():
    score = ["verify", "checkpoint", "--source", "source", "--data", "text.txt"]
    score += ["--num-samples", "2", "--sequence-length", "16"]
    for name, arguments in {
        "quantize": [*JOB, "--preset", "fast", "--mlx-path", "new", "--max-tokens", "1"],
        "dry run": [*JOB, "--dry-run"],
        "verify": score,
        "verify several": [*score[:2], "new", *score[2:]],
        "a failed gate": [*score, "--max-kl", "0"],
        "generate": [*ASK, "--top-logprobs", "1"],
        "compare": [*ASK, "--compare", "source"],
        "export": ["export", "checkpoint", "-o", "new.mlxfn"],
        "wrong usage": [*JOB, "--bits", "7"],
        "a wrong input": [*JOB, "--data", "./absent.txt"],
    }.items():
        status, out = run(*arguments, "--json")
        yield f"status: {name} gives {status}"
        yield from (f"json: {name} {key}" for key in _keys(json.loads(out or "{}")))
    yield from (f"json: doctor {key}" for key in _keys(json.loads(run("doctor", "--json")[1])))


def _keys(value):
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield key
        if not (key in _NAMED_BY_THE_MODEL and isinstance(item, dict)):
            yield from (f"{key}.{inner}" for inner in _keys(item))


def _interrupted_after_a_block(job):
    replace = Path.replace

    def then_stop(file, target):
        replace(file, target)
        if target.name == "block-0.safetensors":
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", then_stop):
        assert run(*job, "--mlx-path", "out")[0] == 130


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files-only", action="store_true", help="for a release with no API")
    options, flags = parser.parse_known_args()
    shutil.copytree(INPUTS, ".", dirs_exist_ok=True)
    assert run(*JOB, *flags, "--mlx-path", "checkpoint")[0] == 0
    _interrupted_after_a_block([*JOB, *flags])
    shutil.copytree("checkpoint", options.folder / "checkpoint")
    shutil.copytree(".out.distq-work", options.folder / "journal")
    if flags:
        (options.folder / "flags.txt").write_text("\n".join(flags) + "\n")
    if not options.files_only:
        cache = str(options.folder / "cache.safetensors")
        assert run(*ASK, "--save-prompt-cache", cache)[0] == 0
        assert run("export", "checkpoint", "-o", str(options.folder / "export.mlxfn"))[0] == 0
        (options.folder / "surface.txt").write_text("\n".join(surface()) + "\n")


if __name__ == "__main__":
    sys.exit(main())
