import gc
import itertools
import json
import re

import numpy as np
import pytest

from distq import job as quantization
from distq.settings.checks import parse_duration, parse_size
from distq.tracing import window
from tests import tiny
from tests.shapes import SHAPES


def recipe_in(err):
    return re.search("by a pass with: (.*)", err)[1].split()


def test_more_time_or_more_macs_buy_more_and_the_plan_fills_the_time(distq, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-8B"][1]))
    windows = []
    for hours, macs in (
        (1, "m4-max:128GB"),
        (3, "m4-max:128GB"),
        (3, "m4-max:128GB x4, thunderbolt"),
    ):
        flags = ["--dry-run", "--json", "--plan-for", macs, "--time", f"{hours}h"]
        status, out, err = distq("quantize", "-m", tmp_path, *flags)
        assert status == 0 and 0.85 < json.loads(out)["seconds"] / 3600 / hours <= 1, err
        windows.append(int(recipe_in(err)[3]))
    assert windows == sorted(set(windows))

    status, _, err = distq("quantize", "-m", tmp_path, *flags, "--time", "5s")
    assert status == 2
    assert (
        distq("quantize", "-m", tmp_path, *flags, *re.search(r"Give (--time \w+)", err)[1].split())[
            0
        ]
        == 0
    )


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (["--num-samples", 224], None),  # the default text
        (["--num-samples", 448], "48"),
        ([], "96"),
        (["--anneal-steps", 5], None),
        (["--bits", 8, "--num-samples", 448], None),  # which has no ADMM
    ],
)
def test_admm_takes_more_steps_where_the_time_buys_more_text(distq, tmp_path, flags, steps):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-8B"][1]))
    job = ["--dry-run", "--plan-for", "m4-max:128GB", "--time", "24h", *flags]
    status, _, err = distq("quantize", "-m", tmp_path, *job)
    assert (status, dict(itertools.pairwise(recipe_in(err))).get("--anneal-steps")) == (0, steps)


def test_a_budget_of_time_lets_the_survey_take_more_text(distq, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-8B"][1]))
    job = ["--dry-run", "--json", "--plan-for", "m4-max:128GB", "--num-samples", 1024]
    usual, timed = (
        json.loads(distq("quantize", "-m", tmp_path, *job, *flags)[1])["seconds_by_stage"]
        for flags in ([], ["--time", "48h"])
    )
    assert timed["survey"] > 1.5 * usual["survey"]


def test_the_journal_keeps_the_recipe_and_its_flags_give_the_same_bytes(
    distq, llama, tmp_path, monkeypatch
):
    (text := tmp_path / "text.txt").write_text(tiny.prose(500, seed=0))
    monkeypatch.setattr("distq.plan.text.tokens_for", lambda _: 480)
    job = ["quantize", "-m", llama, "--data", text, "--sequence-length", 48, "--mlx-path"]
    timed = ["--time", "1h", "--tesseraq-steps", 1, "--distill-steps", 0, "--anneal-steps", 1]
    with tiny.interrupted_after("block-0"):
        status, _, err = distq(*job, tmp_path / "timed", *timed)
    assert (status, "The text has only" in err) == (130, True), err
    recipe = recipe_in(err.partition("The text has only")[2])

    monkeypatch.setattr("distq.plan.budget.spend", None)
    status, _, err = distq(*job, tmp_path / "timed", *timed)
    assert (status, recipe_in(err), "from the journal" in err) == (0, recipe, True), err
    assert distq(*job, tmp_path / "replayed", *recipe, *timed[2:])[0] == 0
    ours, theirs = (tiny.contents(tmp_path / name) for name in ("timed", "replayed"))
    assert ours["model.safetensors"] == theirs["model.safetensors"]


def test_training_gets_the_rest_of_the_time_and_given_flags_hold(distq, llama, text_file, tmp_path):
    flags = ["--bits", 2, "--no-compensation", "--no-correction", "--time", "40s", "--json"]
    with tiny.steps_for_seconds():
        status, out, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert status == 0 and "Training ends" in err, err
    made, record = json.loads(out), json.loads((tmp_path / "out/distq.json").read_text())
    assert made["calibration"]["windows"] == 13 and "due" not in record["training"]
    assert made["quality"]["kl"] < record["training"]["kl_before"]
    card = (tmp_path / "out/README.md").read_text()
    assert "mean KL before training" in card and "same bytes" not in card


def test_training_has_the_memory_that_the_pass_took(distq, llama, text_file, tmp_path, monkeypatch):
    run = quantization.quantize

    def littering(*given):
        made, litter = run(*given), [np.ones(400 * 10**6, np.uint8)]
        litter.append(litter)  # as a model's modules refer to themselves
        gc.disable()
        return made

    monkeypatch.setattr(quantization, "quantize", littering)
    try:
        status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), "--distill-steps", 1)
    finally:
        gc.enable()
    found = re.findall(r"trains blocks 0 to 1, in (\S+ \w+) of", err)
    before, after = (parse_size(one, "") for one in found)
    assert status == 0 and after < before + 200e6, err


def test_training_that_a_measured_window_rules_out_is_refused_before_the_pass(
    distq, llama, text_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(window, "measure", lambda _, __, back: window.Peaks(1, 10**13 * back))
    flags = ["--preset", "fast", "--distill-steps", 1]
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert (status, "Training needs" in err, "held-out loss" in err) == (1, True, False), err


def test_a_journal_whose_recipe_used_all_of_the_time_still_finishes(
    distq, llama, text_file, tmp_path, monkeypatch
):
    recipe = {"num_samples": 9, "batch_size": 3, "sensitivity": False, "anneal_steps": 0}
    recipe |= {"tesseraq_steps": 0, "distill_steps": 2}
    job = ["quantize", "-m", llama, "--data", text_file, "--sequence-length", 48, "--time", "9h"]
    with monkeypatch.context() as earlier, tiny.interrupted_after("block-0"):
        earlier.setattr("distq.plan.budget.spend", lambda *_: recipe)
        assert distq(*job, "--mlx-path", tmp_path / "out")[0] == 130
    status, out, err = distq(*job, "--mlx-path", tmp_path / "out", "--json")
    assert (status, "from the journal" in err, "its steps" in err) == (0, True, True), err
    assert json.loads(out)["calibration"]["windows"] == 9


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


@pytest.mark.parametrize("text", ["1.5h", "90m", "1h30m", "1 Hour 30 min", "5400s"])
def test_times_are_read_as_people_write_them(text):
    assert parse_duration(text, "--time") == 5400
