"""Take two tiny models through every stage and back end, and compare the device with the CPU."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import mlx.core as mx

from distq import commands
from distq.backend import device
from distq.cli.doctor import models
from distq.cluster import Cluster
from distq.cluster.transport import jaccl_obstacle
from distq.errors import DistqError
from distq.events import ignore
from distq.settings import QuantizeSettings, VerifySettings
from distq.verification import verify

_TEXT = str(resources.files("distq.calibration") / "passage.txt")
_EVERY_STAGE = QuantizeSettings(
    model="dense",
    data=_TEXT,
    preset="best",
    awq=True,
    target_bits=4.5,
    num_samples=8,
    sequence_length=32,
    anneal_steps=2,
    tesseraq_steps=2,
    distill_steps=2,
    parallel="data",
    max_tokens=4,
)
_MOST_KL = 0.3  # these jobs leave about a third of this, and a stage that is broken far more
_MOST_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class Check:
    """passed: None if it could not be run here."""

    name: str
    passed: bool | None
    detail: str
    seconds: float


def run(cluster: Cluster) -> Iterator[Check]:
    with contextlib.ExitStack() as stack:
        root = cluster.lead(lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for name, config in models.CONFIGS.items():
            cluster.lead(functools.partial(models.save, root / name, config))
            output = root / f"{name}-out"
            settings = replace(_EVERY_STAGE, model=str(root / name), mlx_path=str(output))
            yield _check(f"{name}: every stage", _quantize, settings, cluster)
            yield _check(f"{name}: device against CPU", _compare, settings, cluster)
            for backend in ("ring", "jaccl"):
                title = f"{name}: over {backend}"
                obstacle = "It needs two ranks." if cluster.size == 1 else None
                if obstacle := obstacle or (
                    jaccl_obstacle(cluster) if backend == "jaccl" else None
                ):
                    yield Check(title, None, obstacle, 0)
                else:
                    other = replace(settings, mlx_path=f"{output}-{backend}", backend=backend)
                    yield _check(title, _quantize, replace(other, parallel="blocks"), cluster)
            cluster.use_backend("mpi")


def _check(
    name: str,
    work: Callable[[QuantizeSettings, Cluster], tuple[bool, str]],
    settings: QuantizeSettings,
    cluster: Cluster,
) -> Check:
    started = time.monotonic()
    try:
        passed, detail = work(settings, cluster)
    except DistqError as error:
        passed, detail = False, str(error)
    return Check(name, passed, detail, round(time.monotonic() - started, 1))


def _quantize(settings: QuantizeSettings, cluster: Cluster) -> tuple[bool, str]:
    (result,) = commands.quantize(settings, cluster, ignore)
    made, review = result.made, result.review
    faults = review.failures + review.problems
    if not any(block.kept != "nearest" for block in made.blocks):
        faults.append("No stage improved on plain rounding.")
    return made.quality.kl < _MOST_KL and not faults, " ".join(
        [f"KL {made.quality.kl:.4f}.", *faults]
    )


def _compare(settings: QuantizeSettings, cluster: Cluster) -> tuple[bool, str]:
    scoring = VerifySettings(
        checkpoint=settings.mlx_path, data=_TEXT, num_samples=2, sequence_length=32, max_tokens=0
    )
    here = verify(scoring, cluster, ignore).quality
    with mx.stream(mx.cpu):
        on_cpu = verify(scoring, cluster, ignore).quality
    difference = max(abs(here.perplexity / on_cpu.perplexity - 1), abs(here.kl - on_cpu.kl))
    alike = " The device is the CPU." * device.on_cpu()
    return difference < _MOST_DIFFERENCE, f"Perplexity and KL differ by {difference:.1e}.{alike}"
