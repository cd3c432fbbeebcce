"""A pass keeps to the clock by its gradient steps."""

import time
from types import SimpleNamespace

import pytest

from distq.cluster import Cluster
from distq.run import timing
from distq.run.pace import Pace
from distq.stages import block, tuning
from tests import tiny


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test says so."""
    found = SimpleNamespace(now=time.monotonic())
    found.monotonic = found.perf_counter = lambda: found.now
    for module in ("run.pace", "run.timing"):
        monkeypatch.setattr(f"distq.{module}.time", found)
    timing.take()
    yield found
    monkeypatch.undo()
    timing.take()


@pytest.mark.parametrize(
    ("slowness", "replayed", "end"),
    [
        (lambda _: 1, 0, 900),
        (lambda _: 0.6, 0, 900),
        (lambda _: 1.3, 0, 900),
        (lambda index: 0.8 + 0.5 * (index > 9), 0, 900),  # another program starts
        (lambda _: 1, 10, 900),
        (lambda _: 0.2, 0, 355),  # all steps are taken
        (lambda _: 3, 0, 2060),  # the least steps are still taken
    ],
)
def test_blocks_end_on_time_unless_their_steps_cannot_make_up_for_the_machine(
    clock, slowness, replayed, end
):
    began, pace = clock.now, Pace(deadline=clock.now + 900)
    for index in range(30):
        with pace.block(30 - index, Cluster()) as share:
            clock.now += 1
            if index >= replayed:
                clock.now += 20 * slowness(index) - 1
                with timing.timed("tesseraq"):
                    clock.now += 40 * share * slowness(index)
    assert clock.now - began == pytest.approx(end, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "seconds", "steps"),
    [([], 1, [5, 13]), ([], 3000, [5, 1]), (["--tesseraq-steps", 3], 3000, [3, 3])],
)
def test_a_late_job_takes_fewer_steps_unless_a_flag_gives_them(
    distq, llama, text_file, tmp_path, clock, monkeypatch, flags, seconds, steps
):
    taken, calibrate, tune = [], block.calibrate, tuning.with_tesseraq

    def slowly(targets, entering, fishers, context):
        taken.append(context.recipe.tesseraq_steps)
        clock.now += seconds
        return calibrate(targets, entering, fishers, context)

    def stepping(result):
        with timing.timed("tesseraq"):
            clock.now += 1
        return tune(result)

    monkeypatch.setattr(block, "calibrate", slowly)
    monkeypatch.setattr(tuning, "with_tesseraq", stepping)
    monkeypatch.setattr("distq.commands.time", clock)
    timed = ["--preset", "balanced", "--time", "1h", "--distill-steps", 0, *flags]
    timed += ["--uniform", "--no-sensitivity", "--anneal-steps", 0]  # which take no steps
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *timed)
    assert (status, taken) == (0, steps), err


@pytest.mark.parametrize(("flags", "left"), [([], 3600 - 2 * 1000), (["--restart"], 3600)])
def test_a_job_that_resumes_has_what_its_earlier_runs_left_of_the_time(
    distq, llama, text_file, tmp_path, clock, monkeypatch, flags, left
):
    calibrate, due = block.calibrate, []

    def slowly(*given):
        clock.now += 1000
        return calibrate(*given)

    job = [*tiny.job(llama, tmp_path / "out", text_file), "--time", "1h"]
    with monkeypatch.context() as patch:
        patch.setattr(block, "calibrate", slowly)
        patch.setattr("distq.run.log.time", clock)
        for last in ("block-0", "block-1"):
            with tiny.interrupted_after(last):
                assert distq(*job)[0] == 130
    monkeypatch.setattr("distq.improvement.train", lambda _, until, __: due.append(until.seconds))
    status, _, err = distq(*job, *flags)
    assert (status, due) == (0, [pytest.approx(left, abs=300)]), err
