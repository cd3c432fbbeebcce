"""The commands that ranks share: quantize, its dry run, improve and verify."""

import atexit
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from distq import commands, improvement
from distq.api.calls import (
    P,
    Result,
    Settings,
    shown_as,
)
from distq.api.process import log, prepare_device, tell
from distq.backend.awake import keep_awake
from distq.backend.kernels import fast_kernels
from distq.cluster import Cluster, join
from distq.cluster.members import require_same_versions
from distq.errors import UsageError, paths_explained
from distq.evaluate import page
from distq.evaluate.behaviour import Behaviour
from distq.events import Listener
from distq.generate.trial import Trial
from distq.plan.forecast import Forecast
from distq.run.report import QuantizeReport
from distq.settings import DEFAULT_TIMEOUT, QuantizeSettings, VerifySettings
from distq.settings.arguments import checked
from distq.settings.improve import ImproveSettings
from distq.training.result import Improved
from distq.verification import verify as verify_one


def _command(
    settings: Callable[P, Settings], work: Callable[[Settings, Cluster, Listener], Result]
) -> Callable[P, Result]:
    """A function that takes the fields of `settings`, with their types, on every rank."""

    def command(*arguments: P.args, **fields: P.kwargs) -> Result:
        cluster = _cluster()
        try:
            require_same_versions(cluster.members)
            listener = tell if cluster.rank == 0 else lambda _: None
            given = checked(command.__name__, settings, arguments, fields)
            with fast_kernels(), paths_explained():
                return work(cast(Callable[..., Settings], settings)(**given), cluster, listener)
        except BaseException:
            if not cluster.all_fail_too():  # the others would wait for this rank for ever
                print(f"{cluster.name_of(cluster.rank)}: {traceback.format_exc()}", file=sys.stderr)
                cluster.abort(1)
            raise

    shown_as(command, settings, work)
    command.__doc__ = f"The keywords are the command's flags, the fields of {settings.__name__}."
    return command


@dataclass(frozen=True)
class Quantized(QuantizeReport):
    """A finished job's report, with the gates that it failed.

    generation: None unless a check was asked for, since it loads the whole checkpoint.
    visibility: of the repository that it was uploaded to: public, gated or private.
    """

    failures: list[str]
    generation: Trial | None
    behaviour: Behaviour | None
    checkpoint: str
    uploaded_to: str | None
    visibility: str | None = None


def _quantize_sizes(
    settings: QuantizeSettings, cluster: Cluster, listener: Listener
) -> list[Quantized]:
    if settings.dry_run:
        raise UsageError("A dry run returns a plan, not a report. Call distq.dry_run instead.")
    done = commands.quantize(settings, cluster, listener)
    reviews = [result.review for result in done]
    cluster.lead(lambda: page.write(settings.report, reviews, listener, held_out=True))
    uploads = commands.upload_those_that_passed(settings, done, cluster, listener)
    return [
        Quantized(
            **vars(result.made),
            failures=review.failures,
            generation=review.generation if settings.asks_for_checks else None,
            behaviour=review.behaviour,
            checkpoint=review.checkpoint,
            uploaded_to=there.repository if there else None,
            visibility=there.visibility if there else None,
        )
        for result, review, there in zip(done, reviews, uploads, strict=True)
    ]


def _quantize(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> Quantized:
    if settings.sizes is not None:
        raise UsageError("quantize() makes one checkpoint. Call distq.quantize_sizes instead.")
    return _quantize_sizes(settings, cluster, listener)[0]


def _dry_run(settings: QuantizeSettings, cluster: Cluster, listener: Listener) -> Forecast:
    if settings.sizes is not None:
        raise UsageError("dry_run() plans one checkpoint. Call it once for each size.")
    (plan,) = commands.dry_run(settings, cluster, listener).values()
    plan.require_disk_space()
    return plan


def _improve(settings: ImproveSettings, cluster: Cluster, listener: Listener) -> Improved:
    if settings.dry_run:
        raise UsageError("A dry run returns a plan, not a report. Run distq improve --dry-run.")
    return improvement.improve(settings, cluster, listener)


quantize = _command(QuantizeSettings, _quantize)
quantize_sizes = _command(QuantizeSettings, _quantize_sizes)
dry_run = _command(QuantizeSettings, _dry_run)
improve = _command(ImproveSettings, _improve)
verify = _command(VerifySettings, verify_one)


@functools.cache
def _cluster() -> Cluster:
    """Ranks join once, and stay until the program ends."""
    prepare_device()
    if warning := keep_awake():
        log.warning(warning)
    cluster = join(DEFAULT_TIMEOUT)

    @atexit.register
    def leave() -> None:
        if hasattr(sys, "last_value") and not cluster.all_fail_too():  # an uncaught exception
            cluster.abort(1)
        cluster.leave()

    return cluster
