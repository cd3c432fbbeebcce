import itertools
import json
import re
from types import SimpleNamespace

import pytest

from distq.backend import speed
from distq.settings.checks import parse_duration
from tests import tiny
from tests.shapes import SHAPES


def recipe_in(err):
    return re.search("which these flags repeat: (.*)", err)[1].split()


def test_more_time_or_more_macs_buy_more_and_the_plan_fills_the_time(distq, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-8B"][1]))
    windows = []
    for hours, macs in (
        (1, "m4-max:128GB"),
        (8, "m4-max:128GB"),
        (8, "m4-max:128GB x4, thunderbolt"),
    ):
        flags = ["--dry-run", "--json", "--plan-for", macs, "--time", f"{hours}h"]
        status, out, err = distq("quantize", "-m", tmp_path, *flags)
        assert status == 0 and 0.85 < json.loads(out)["seconds"] / 3600 / hours <= 1, err
        windows.append(int(recipe_in(err)[1]))
    assert windows == sorted(set(windows))

    status, _, err = distq("quantize", "-m", tmp_path, *flags, "--time", "5s")
    assert status == 2
    assert (
        distq("quantize", "-m", tmp_path, *flags, *re.search(r"Give (--time \w+)", err)[1].split())[
            0
        ]
        == 0
    )


def test_the_journal_keeps_the_recipe_and_its_flags_give_the_same_bytes(
    distq, llama, tmp_path, monkeypatch
):
    (text := tmp_path / "text.txt").write_text(tiny.prose(500, seed=0))
    job = ["quantize", "-m", llama, "--data", text, "--sequence-length", 48, "--mlx-path"]
    timed = ["--time", "1h", "--tesseraq-steps", 1, "--distill-steps", 0, "--anneal-steps", 1]
    with tiny.interrupted_after("block-0"):
        status, _, err = distq(*job, tmp_path / "timed", *timed)
    assert (status, "The text has only" in err) == (130, True), err
    recipe = recipe_in(err.partition("The text has only")[2])

    monkeypatch.setattr("distq.plan.budget.spend", None)
    status, _, err = distq(*job, tmp_path / "timed", *timed)
    assert (status, recipe_in(err), "from the journal" in err) == (0, recipe, True), err
    assert distq(*job, tmp_path / "replayed", *recipe)[0] == 0
    ours, theirs = (tiny.contents(tmp_path / name) for name in ("timed", "replayed"))
    assert all(ours[name] == theirs[name] for name in ("model.safetensors", "README.md"))


@pytest.mark.parametrize(("tied", "bits"), [(True, "4"), (False, "4,6")])
def test_a_rotation_that_is_left_out_is_remarked_on_only_if_its_flag_was_given(
    distq, tmp_path, tied, bits
):
    config = SHAPES["Llama-3-8B"][1] | {"tie_word_embeddings": tied}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = ["quantize", "-m", tmp_path, "--dry-run", "--plan-for", "m4-max:128GB", "--time", "2h"]
    for given in ([], ["--rotation"]):
        status, _, err = distq(*job, "--bits", bits, *given)
        assert (status, "needs an untied head" in err) == (0, bool(given)), err


def test_a_budgets_trial_of_speed_outlasts_a_busy_moment(monkeypatch):
    def matmul(seconds, busy_readings):
        steps = itertools.chain([0.004] * busy_readings, itertools.repeat(0.001))
        clock = SimpleNamespace(perf_counter=itertools.accumulate(steps).__next__)
        monkeypatch.setattr(speed, "time", clock)
        monkeypatch.setattr(speed, "_by_length_of_trial", {})
        budgeted = speed.measure(seconds)
        assert speed.measure(seconds / 2) is budgeted  # the plan's own, shorter trial
        return budgeted.matmul

    assert matmul(1, 120) == pytest.approx(matmul(0.1, 0))


@pytest.mark.parametrize("text", ["1.5h", "90m", "1h30m", "1 Hour 30 min", "5400s"])
def test_times_are_read_as_people_write_them(text):
    assert parse_duration(text, "--time") == 5400
