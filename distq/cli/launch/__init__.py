"""Quantize under mpirun, then verify and print a sample. Without -m, a small demonstration."""

import argparse
import contextlib
import dataclasses
import os
import shlex
import signal
import sys
from pathlib import Path

from distq import backend
from distq.checkpoint.places import training_folder, transcript_file, work_folder
from distq.cli.flags import add_timeout
from distq.cli.job_flags import add_job_flags, read_job
from distq.cli.launch.hostfile import Host, read_hostfile
from distq.cli.remarks import remark
from distq.errors import DistqError, UsageError
from distq.run import ladder
from distq.settings import GenerateSettings, QuantizeSettings, VerifySettings
from distq.settings.checks import as_flags
from distq.settings.data import SCORING_WINDOWS
from distq.settings.gates import GateSettings

DEMONSTRATION = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": str(Path(backend.__file__).parents[1] / "methods" / "*.py"),  # text that is at hand
    "num_samples": 8,
    "sequence_length": 1024,  # so that the two held-out windows are enough for a verdict
    "preset": "fast",
}
_DEMONSTRATION_RANKS = 2
_FINAL_STATUSES = (2, 3, 130)  # wrong usage, a ruined model, interrupted
_PROMPT = "Why is the sky blue?"


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster = parser.add_argument_group("cluster")
    where = cluster.add_mutually_exclusive_group()
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="the Macs to run on")
    where.add_argument(
        "--ranks", "-n", type=int, metavar="N", help="local ranks (default: 1; 2 without -m)"
    )
    cluster.add_argument(
        "--interface", metavar="NAME", help="an interface or subnet for MPI (default: the fastest)"
    )
    cluster.add_argument(
        "--retries", type=int, default=0, metavar="N", help="resume N times, without lost hosts"
    )
    cluster.add_argument(
        "--detach", action="store_true", help="outlive the terminal, printing to OUT.distq.txt"
    )
    add_timeout(cluster)
    add_job_flags(parser)


def start(options: argparse.Namespace) -> int:
    from distq.cli.launch import mpirun

    demonstration = options.model is None
    for field, value in DEMONSTRATION.items() if demonstration else ():
        if getattr(options, field) is None:
            setattr(options, field, value)
    settings = read_job(options)
    for notice in options.notices:
        remark(f"Note: {notice}")
    hosts = _hosts(options, _DEMONSTRATION_RANKS if demonstration else 1)
    if options.retries < 0:
        raise UsageError(f"--retries {options.retries} is out of range. Give 0 or more.")
    output = Path(settings.mlx_path).expanduser().resolve()
    outputs = [Path(one.mlx_path).expanduser().resolve() for one in ladder.sizes(settings).values()]
    timeout = f"--timeout={options.timeout}"
    for stop in (signal.SIGINT, signal.SIGTERM):  # as an exception, which stops mpirun too
        signal.signal(stop, signal.default_int_handler)

    needs_mlx_vlm = len(hosts) > 1 and _needs_mlx_vlm(settings)
    for attempt in range(options.retries + 1):
        with mpirun.assemble(hosts, options.interface, attempt > 0, needs_mlx_vlm, remark) as ranks:
            job = dataclasses.replace(settings, max_memory=ranks.max_memory(settings.max_memory))
            if options.detach and not attempt:
                _detach(transcript_file(output))
            remark("\n== Quantize")
            status = mpirun.run(ranks.line(["quantize", *as_flags(job), timeout]))
            if settings.dry_run:
                return status
            if status == 0:
                remark("\n== Verify")
                status = mpirun.run(ranks.line(["verify", *_verify_flags(job, outputs), timeout]))
                return status or _sample(settings, outputs[0])
        # Without a journal the job never began: its input is at fault, and would be again.
        journals = (place(one) for one in outputs for place in (work_folder, training_folder))
        if status in _FINAL_STATUSES or not any(map(Path.exists, journals)):
            break
        if attempt < options.retries:
            remark(f"\nThe job failed. Resuming, retry {attempt + 1} of {options.retries}.")
            settings = dataclasses.replace(settings, restart=False)
    return status


def _needs_mlx_vlm(settings: QuantizeSettings) -> bool:
    """Whether every rank builds the model through it, and not rank 0 alone."""
    backend.prepare()
    from distq.sources.loaders import require_mlx_vlm
    from distq.sources.locating import locate

    with contextlib.suppress(DistqError):  # the job says so in its turn
        if locate(settings.model, settings.revision).loader == "mlx-vlm":
            require_mlx_vlm(settings.model, "is a model that mlx-lm does not run")
            return True
    return False


def _verify_flags(settings: QuantizeSettings, outputs: list[Path]) -> list[str]:
    check = VerifySettings(
        checkpoint=str(outputs[0]),
        data=settings.data,
        text_field=settings.text_field,
        max_memory=settings.max_memory,
        num_samples=min(SCORING_WINDOWS, 2 * settings.held_out_samples),
        sequence_length=settings.sequence_length,
        trust_remote_code=settings.trust_remote_code,
        **{gate.name: getattr(settings, gate.name) for gate in dataclasses.fields(GateSettings)},
    )
    return [*map(str, outputs), *as_flags(check, skip="checkpoint")]


def _sample(settings: QuantizeSettings, output: Path) -> int:
    from distq.cli.launch import mpirun

    sample = GenerateSettings(
        model=str(output),
        prompt=_PROMPT,
        max_tokens=64,
        trust_remote_code=settings.trust_remote_code,
    )
    remark(f"\n== {_PROMPT}")
    return mpirun.run([sys.executable, "-P", "-m", "distq", "generate", *as_flags(sample)])


def _detach(transcript: Path) -> None:
    """Only a child in a session of its own returns from here."""
    try:
        transcript.parent.mkdir(parents=True, exist_ok=True)
        sink = os.open(transcript, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError as error:
        raise DistqError(
            f"Cannot write {transcript}: {error.strerror}. Check --mlx-path."
        ) from error
    if child := os.fork():
        remark(f"Detached. Watch: tail -f {shlex.quote(str(transcript))}   Stop: kill {child}")
        os._exit(0)  # without undoing the set-up that the child now owns
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sink, 1)
    os.dup2(sink, 2)


def _hosts(options: argparse.Namespace, default_ranks: int) -> list[Host]:
    if options.hostfile is not None:
        return read_hostfile(options.hostfile)
    if options.ranks is not None and options.ranks < 1:
        raise UsageError(f"--ranks {options.ranks} is out of range. Give 1 or more.")
    return [Host("localhost", options.ranks or default_ranks)]
