"""`distq improve` rounds a checkpoint again on more text, with stock mlx-lm as the judge."""

import itertools
import json
import re

import mlx.core as mx
import pytest

from benchmarks.sweep.sources import save_source
from distq.checkpoint import places
from distq.errors import DistqError
from distq.run.journal import Journal
from distq.sources.headers import read_header
from distq.training.clock import Clock
from tests import ranks, tiny, vision
from tests.training.conftest import arrays, fresh_kl, job

CODES = "model.layers.1.self_attn.o_proj.weight"


def mixed(path, _):
    """Precisions that no flags of distq's could ask for."""
    if path.endswith("0.self_attn.v_proj"):
        return {"bits": 5, "group_size": 32}
    return not path.endswith("1.self_attn.k_proj")


def test_new_codes_have_the_old_layout_and_are_made_once(distq, plainly, text_file):
    source, plain = plainly("mixtral", mixed)
    before, better = tiny.contents(plain), plain.with_name("q2-improved")
    status, out, err = distq(*job(source, plain, text_file, 2), "--json")
    assert (status, "Rounding the source again" in err) == (0, True), err
    start, rounded, *_ = json.loads(out)["curve"]
    assert (rounded["steps"], rounded["kept"]) == (0, True)
    assert fresh_kl(source, better) < 0.7 * fresh_kl(source, plain)
    assert read_header(better / "model.safetensors") == read_header(plain / "model.safetensors")
    assert (better / "config.json").read_bytes() == (plain / "config.json").read_bytes()
    assert tiny.contents(plain) == before
    assert not mx.array_equal(arrays(plain)[CODES], arrays(better)[CODES])
    assert not (places.training_folder(better) / "pass").exists()

    # Other windows begin a new count, and the checkpoint has no use for a second pass.
    status, out, err = distq(*job(source, plain, text_file, 2), "--seed", 1, "--json")
    assert (status, "Rounding" in err) == (0, False), err
    assert json.loads(out)["kl_before"] < 0.8 * start["kl"]


def test_a_run_with_more_time_makes_the_pass_that_an_earlier_one_had_no_time_for(
    distq, plainly, text_file, monkeypatch
):
    source, plain = plainly()
    better = plain.with_name("q2-improved")
    with monkeypatch.context() as patch:
        patch.setattr("distq.rerounding._FOR_THE_PASS", 1e-3)
        patch.setattr("distq.plan.budget._AT_MOST", 1e-6)
        patch.setattr("distq.plan.budget._FOR_THE_TEXT", 1e-6)
        patch.setattr("distq.training.journal.TrainingJournal.drop_weights", lambda _: None)
        status, _, err = distq(*job(source, plain, text_file, 8))
    assert status == 0 and re.search(r"codes stay as they are.*of --time", err, re.S), err
    assert mx.array_equal(arrays(plain)[CODES], arrays(better)[CODES])
    trained = fresh_kl(source, better)

    status, out, err = distq(*job(source, plain, text_file, 12), "--json")
    assert json.loads(out)["rounded_again"], err
    *_, rounded, last = json.loads(out)["curve"]
    kept = last if last["kept"] else rounded
    assert json.loads(out)["tokens"] == kept["tokens"] - rounded["tokens"] < kept["tokens"]
    assert fresh_kl(source, better) < 0.8 * trained, err
    assert last["kl"] < 1.1 * rounded["kl"]  # the journal's old scales were not put on new codes


def test_a_pass_that_is_no_better_is_dropped(distq, quantize, llama, text_file, monkeypatch):
    given, _ = quantize(llama, "--bits", 2, "--preset", "fast")
    (given / "distq.json").unlink()
    weak = {"preset": "fast", "num_samples": 1}
    monkeypatch.setattr("distq.plan.budget.affordable", lambda *_: (weak, None))
    monkeypatch.setattr("distq.plan.budget.most_windows", lambda *_: 2)
    better = given.with_name(f"{given.name}-improved")
    status, out, err = distq(*job(llama, given, text_file, 1), "--json")
    assert [point["kept"] for point in json.loads(out)["curve"][:2]] == [True, False], err
    assert mx.array_equal(arrays(given)[CODES], arrays(better)[CODES])
    status, _, err = distq(*job(llama, given, text_file, 3))
    assert (status, "Rounding" in err) == (0, False), err


def test_a_default_checkpoint_is_rounded_again_only_on_far_more_text_of_its_kind(
    distq, quantize, llama, text_file, tmp_path
):
    given, _ = quantize(llama, "--bits", 3, "--preset", "balanced", "--num-samples", 3)
    asked, better = job(llama, given, text_file, 1), given.with_name(f"{given.name}-improved")
    (other := tmp_path / "other.txt").write_text(tiny.prose(5000, seed=1))
    assert "other --data" in distq(*job(llama, given, other, 1), "--dry-run")[2]
    assert "preset balanced and 1,024 tokens" in distq(*asked, "--dry-run")[2]

    status, out, err = distq(*asked, "--json")
    assert (status, json.loads(out)["rounded_again"]) == (0, True), err
    assert fresh_kl(llama, better) < 0.9 * fresh_kl(llama, given)
    assert read_header(better / "model.safetensors") == read_header(given / "model.safetensors")
    assert "a pass" not in distq(*job(llama, better, text_file, 1), "--dry-run")[2]

    scaled, _ = quantize(llama, "--awq", "--num-samples", 3, name="scaled")
    status, _, err = distq(*job(llama, scaled, text_file, 1), "--dry-run")
    assert (status, "a pass" in err) == (0, False), err


def test_a_pass_takes_the_text_of_the_last_one_too(distq, llama, tmp_path):
    (text := tmp_path / "text.txt").write_text(tiny.prose(600, seed=0))
    assert distq(*tiny.job(llama, tmp_path / "given", text), "--num-samples", 6)[0] == 0
    with tiny.interrupted_after("layout"):
        status, _, err = distq(*job(llama, tmp_path / "given", text, 1))
    assert (status, "text.txt: 1,024 tokens" in err) == (130, True), err


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "gemma3", "gemma4", "gpt_oss", "qwen3_next", "deepseek_v3", "llama4", "qwen2_5_vl"],
)
def test_the_default_checkpoint_of_any_family_is_rounded_again(
    distq, quantize, text_file, tmp_path_factory, model_type
):
    sees, folder = model_type == "qwen2_5_vl", tmp_path_factory.mktemp("source")
    source = vision.save_model(folder) if sees else save_source(folder / "model", model_type)
    given, _ = quantize(source, "--bits", 3, "--preset", "balanced", "--num-samples", 2)
    status, out, err = distq(*job(source, given, text_file, 2), "--json")
    assert status == 0 and json.loads(out)["rounded_again"], err
    better = given.with_name(f"{given.name}-improved")
    assert read_header(better / "model.safetensors") == read_header(given / "model.safetensors")
    assert sees or fresh_kl(source, better) < fresh_kl(source, given)


def test_the_time_of_a_pass_that_was_stopped_counts(distq, plainly, text_file, monkeypatch):
    source, plain = plainly()
    with monkeypatch.context() as patch, tiny.interrupted_after("block-1"):
        seconds = itertools.chain([0], itertools.repeat(5))
        patch.setattr(Clock, "seconds", property(lambda _: next(seconds)))
        assert distq(*job(source, plain, text_file, 7))[0] == 130
    status, out, err = distq(*job(source, plain, text_file, 7), "--json")
    assert (status, "from the journal" in err) == (0, True), err
    assert [(one["seconds"], one["steps"]) for one in json.loads(out)["curve"][1:]] == [
        (5, 0),
        (7, 2),
    ]


def test_a_pass_that_one_rank_loses_is_finished_by_two(distq, plainly, text_file, monkeypatch):
    source, plain = plainly()
    asked, better = job(source, plain, text_file, 1), plain.with_name("q2-improved")
    write, name = Journal.write, "model.layers.0.self_attn.o_proj.weight"

    def failing(journal, step, entry):
        write(journal, step, entry)
        if step == "block-0":
            raise DistqError("injected")

    monkeypatch.setattr(Journal, "write", failing)
    assert "injected" in distq(*asked)[2]
    assert fresh_kl(source, better) == fresh_kl(source, plain)
    kept = mx.load(str(places.training_folder(better) / "pass/block-0.safetensors"))[name]
    mx.eval(kept)
    done = ranks.run(2, "-m", "tests.cluster.far_job", "-", *asked)
    said = done.stdout + done.stderr
    assert done.returncode == 0 and re.search("Training +rounding again", said), said
    assert said.count(f"sends block 0 of {source}") == 1  # for the pass and the training around it
    assert mx.array_equal(arrays(better)[name], kept)
    assert fresh_kl(source, better) < 0.7 * fresh_kl(source, plain)
