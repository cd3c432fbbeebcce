"""`distq improve`, with stock mlx-lm as the judge."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import distq as api
from distq.calibration import overlap
from distq.calibration.corpus import Reader
from distq.checkpoint import places
from distq.checkpoint.provenance import Provenance
from distq.evaluate.quality import Quality
from distq.events import ignore
from distq.methods import distillation
from distq.settings.data import DataSettings
from distq.sources.headers import read_header
from distq.sources.identity import identity
from distq.sources.locating import locate
from distq.training import course
from distq.training.course import Course
from distq.training.student import Student
from distq.training.text import Text
from tests import ranks, tiny
from tests.shapes import SHAPES
from tests.sources.test_adapter import peft
from tests.training.conftest import arrays, fresh_kl, job


def test_the_gradient_at_the_logits_is_that_of_the_kl_with_the_rest_as_one_token():
    source, ours = (3 * mx.random.normal((5, 300), key=mx.random.key(seed)) for seed in (0, 1))
    tokens, wanted = distillation.predictions(source)

    def kl(logits):
        own = mx.take_along_axis(mx.softmax(logits, -1), tokens, -1)
        p, q = (mx.concatenate([a, 1 - a.sum(-1, keepdims=True)], -1) for a in (wanted, own))
        return -(p * mx.log(q)).sum()

    found = distillation.at_logits(ours, [tokens, wanted])
    assert mx.allclose(found, mx.grad(kl)(ours), atol=1e-5)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_another_tools_checkpoint_gains_and_keeps_its_codes_and_layout(
    distq, converted, text_file, tmp_path, model_type
):
    source, plain = converted(model_type)
    before, page = tiny.contents(plain), tmp_path / "page.html"
    status, out, err = distq(*job(source, plain, text_file, 24), "--json", "--report", page)
    assert status == 0, err
    made, better = json.loads(out), plain.with_name("q2-improved")
    assert (made["seconds"], made["ended"]) == (24, "its time is up")
    assert tiny.contents(plain) == before and "<polyline" in page.read_text()
    assert made["quality"]["kl"] < made["kl_before"] and len(made["quality"]["kl_by_text"]) == 2
    assert fresh_kl(source, better) < 0.95 * fresh_kl(source, plain)
    assert read_header(better / "model.safetensors") == read_header(plain / "model.safetensors")
    one, other = arrays(plain), arrays(better)
    changed = {name for name in one if not mx.array_equal(one[name], other[name])}
    assert {one[name].dtype for name in changed} == {mx.bfloat16}
    assert {n for n in one if n.endswith(".scales") and ".layers." in n} <= changed
    assert distq("verify", better, "--data", text_file, "--sequence-length", 32)[0] == 0

    status, out, err = distq(*job(source, plain, text_file, 1), "--json")
    assert json.loads(out)["curve"] == made["curve"] and "carries on after" in err
    status, out, err = distq(*job(source, plain, text_file, 27), "--json")
    assert json.loads(out)["curve"][-1]["tokens"] > made["curve"][-1]["tokens"], err


def test_steps_that_do_harm_are_never_kept_and_training_says_why_it_ends(
    quantize, llama, text_file, monkeypatch
):
    out, _ = quantize(llama, "--bits", 3)
    before = (out / "model.safetensors").read_bytes()
    monkeypatch.setattr(distillation, "_RATES", dict.fromkeys(distillation._RATES, 50.0))
    monkeypatch.setattr(course, "_STEPS_TO_WAIT", 8)
    monkeypatch.setattr("distq.plan.training._ROUND_SECONDS", 4)
    monkeypatch.setattr("distq.training.clock._LOT_SECONDS", 20)
    made = api.improve(checkpoint=out, mlx_path=out, time="1h", data=text_file, sequence_length=32)
    assert "stopped paying" in made.ended and made.tokens == 0
    assert (out / "model.safetensors").read_bytes() == before


def objection_to(change, ceilings):
    """To weights that change the KL of six windows of prose and two of code, with noise."""

    def scores(kl):
        return course.Scores([np.rec.fromarrays([row], names="kl") for row in kl], True)

    old, noise = np.ones((8, 256)), np.random.default_rng(0).normal(0, 0.3, (8, 256))
    new = old + noise - noise.mean(1, keepdims=True) + np.reshape(change, (-1, 1))
    return course.objection(scores(new), scores(old), 6, ["prose"] * 6 + ["code"] * 2, ceilings)


def test_a_gain_must_exceed_its_noise_and_cost_no_kind_of_text():
    costly = [-0.2] * 6 + [0.01] * 2
    found = [objection_to(one, {"prose": 1, "code": 1}) for one in (-0.1, -0.002, costly, np.nan)]
    noisy, worse = "the gain is within its noise", "KL on code has risen by 1.0%"
    assert found == [None, noisy, worse, "no gain"]


def test_a_kinds_lucky_score_does_not_bar_later_gains():
    before_training = {"prose": 1.5, "code": 1.5}
    assert objection_to([-0.2] * 6 + [0.01] * 2, before_training) is None
    assert "on code" in objection_to([-0.2] * 6 + [0.1] * 2, before_training)
    assert "on code" in objection_to([-0.2] * 6 + [0.01] * 2, {})  # as an older journal has it


def checked(made, kl, kept):
    return made.checked(Quality(1, 1, kl, 1, 1, "good"), kept)


def test_no_kind_may_end_above_where_the_last_pass_left_it():
    def trained(made, kl):
        return checked(made.after(100, np.zeros((1, 8)), 0), kl, True)

    made = trained(checked(Course(1), 0.9, True), 0.8)
    assert made.untrained.kl == 0.9
    assert trained(checked(replace(made, lost=made.tokens), 0.3, True), 0.2).untrained.kl == 0.3


def test_training_goes_on_while_it_gains_and_not_where_nothing_was_lost():
    def after(*kls):
        made = checked(Course(1), kls[0], True)
        for kl in kls[1:]:
            made = checked(made.after(100, np.zeros((1, 1)), 0), kl, kl < made.best.kl)
        return made.stall()

    assert after(0.5, 0.45, 0.44, 0.43, 0.42, 0.41) is None
    assert "stopped paying" in after(0.5, 0.45, 0.449, 0.451, 0.448)
    assert "nothing to gain" in after(0.0005)


@pytest.mark.parametrize(("last", "goes_on"), [(0.0955, True), (0.0970, False)])
def test_training_goes_on_while_a_gain_that_is_not_yet_kept_grows(last, goes_on):
    made = checked(Course(1), 0.1034, True)
    for kl, kept in ((0.0971, True), (0.0975, False), (0.0972, False), (last, False)):
        made = checked(made.after(100, np.zeros((1, 1)), 0), kl, kept)
    assert (made.stall() is None) == goes_on


def test_a_wrong_pair_or_output_is_refused_and_nothing_is_written(
    distq, converted, make_model, quantize, text_file, tmp_path
):
    (source, plain), out = converted(), tmp_path / "better"
    other = shutil.copytree(source, tmp_path / "other")
    weights = arrays(source)
    mx.save_safetensors(str(other / "model.safetensors"), {n: a[::-1] for n, a in weights.items()})
    ours, _ = quantize(source)
    for arguments, said in (
        ([plain], "Pass --source"),
        ([plain, "--source", other], "not rounded from"),
        ([ours, "--source", other], "is not the model that"),
        ([source], "not a quantized MLX checkpoint"),
        ([plain, "--source", source, "--mlx-path", ours], "--overwrite"),
        ([plain, "--source", source, "--mlx-path", source, "--overwrite"], "overlaps the source"),
        ([ours, "--max-memory", "1MB"], "Training needs"),
    ):
        status, _, err = distq("improve", "--mlx-path", out, "--time", "1m", *arguments)
        assert status in (1, 2) and said in err, err
        assert not out.exists() and not places.training_folder(out).exists()


def test_the_caches_folder_of_a_hub_model_is_that_model(real_model, llama):
    source = locate(real_model)
    record = Provenance(real_model, source.revision, identity(source), {}, {})
    assert record.was_made_from(locate(str(source.path)))
    assert not record.was_made_from(locate(str(llama)))


def test_a_copy_of_a_hub_source_is_that_source_and_a_light_fine_tune_is_not(
    distq, stand_in, llama, text_file, tmp_path
):
    stand_in.repositories["some/model"] = {"private": False, "files": tiny.contents(llama)}
    made = tmp_path / "made"
    assert distq(*tiny.job("some/model", made, text_file), "--preset", "nearest")[0] == 0
    tuned = shutil.copytree(llama, tmp_path / "tuned")
    weights = {name: array * 1.01 for name, array in arrays(llama).items()}
    mx.save_safetensors(str(tuned / "model.safetensors"), weights)
    asked = "improve", made, "--time", "1m", "--dry-run", "--source"
    assert distq(*asked, llama)[0] == 0
    assert "is not the model that" in " ".join(distq(*asked, tuned)[2].split())


def test_a_folders_copy_on_the_hub_is_that_source_and_a_light_fine_tune_is_not(
    distq, stand_in, llama, text_file, tmp_path
):
    tuned = shutil.copytree(llama, tmp_path / "tuned")
    weights = {name: array * 1.01 for name, array in arrays(llama).items()}
    mx.save_safetensors(str(tuned / "model.safetensors"), weights)
    for name, folder in (("some/model", llama), ("some/tuned", tuned)):
        stand_in.repositories[name] = {"private": False, "files": tiny.contents(folder)}
    made = tmp_path / "made"
    assert distq(*tiny.job(llama, made, text_file), "--preset", "nearest")[0] == 0
    assert "is not the model that" in " ".join(
        distq(*job("some/tuned", made, text_file, 4))[2].split()
    )
    status, _, err = distq(*job("some/model", made, text_file, 4))
    assert status == 0, err


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_dry_run_downloads_no_weights_to_check_the_source(
    distq, stand_in, llama, text_file, tmp_path, has_adapter
):
    stand_in.repositories["some/model"] = {"private": False, "files": tiny.contents(llama)}
    flags = ["--preset", "nearest", *["--adapter-path", peft(tmp_path / "lora")] * has_adapter]
    assert distq(*tiny.job(llama, tmp_path / "made", text_file), *flags)[0] == 0
    status, _, err = distq(*job("some/model", tmp_path / "made", text_file, 4), "--dry-run")
    assert (status, "without the adapter" in err) == (0, False), err
    assert not list(locate("some/model").path.glob("*.safetensors"))


def test_text_that_only_a_pass_has_seen_comes_after_new_text_and_before_any_repeat(llama, tmp_path):
    (file := tmp_path / "text.txt").write_text(tiny.prose(6000, seed=0))
    data, events = DataSettings(data=str(file)), []
    reader = Reader(locate(str(llama)), False, ignore)
    calibrated = reader.fresh(data, 32, 128, 0, "", False).marks()
    text, trained, shares = Text(reader, data, 128, 0, calibrated, events.append), "", []
    while not events:
        lot = text.lot(len(shares), 32, "", trained)
        assert len(lot.windows) >= 16, "scraps are not worth a round"
        shares.append(np.mean([overlap.Marks(calibrated).seen(one).mean() for one in lot.windows]))
        trained = overlap.joined(trained, lot.marks())
    assert shares[0] < 0.05 and max(shares[1:-1]) > 0.5, shares


def test_a_little_text_is_taken_again_beside_the_sources_own(distq, converted, tmp_path):
    (text := tmp_path / "little.txt").write_text(tiny.prose(400, seed=0))
    status, _, err = distq(*job(*converted(), text, 16))
    assert (status, "The text is used up" in err) == (0, True), err


def test_arrays_that_wait_on_disk_and_experts_that_take_turns_are_trained(
    distq, converted, text_file, monkeypatch
):
    source, plain = converted("mixtral")
    monkeypatch.setattr("distq.tracing.spill.Budget.take", lambda *_: False)
    read = Student.read
    monkeypatch.setattr("distq.training.student.Student.read", lambda *a: read(*a[:-1], 1))
    assert distq(*job(source, plain, text_file, 16))[0] == 0
    name = "model.layers.0.block_sparse_moe.switch_mlp.up_proj.scales"
    moved = arrays(plain)[name] != arrays(plain.with_name("q2-improved"))[name]
    assert moved.any((1, 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_train_a_far_checkpoint_and_one_carries_on(distq, converted, text_file, count):
    source, plain = converted(num_hidden_layers=4)
    asked = [*job(source, plain, text_file, 24), "--json"]
    done = ranks.run(count, "-m", "tests.cluster.far_job", "-", *asked)
    assert done.returncode == 0 and "Rank 1 on" in done.stderr, done.stderr
    assert done.stderr.count(f"Rank 0 sends block 0 of {source}") == 1
    made, better = json.loads(done.stdout), plain.with_name("q2-improved")
    assert fresh_kl(source, better) < 0.95 * fresh_kl(source, plain)
    one, other = arrays(plain), arrays(better)
    for name in (f"model.layers.{index}.mlp.up_proj.scales" for index in range(4)):
        assert not mx.array_equal(one[name], other[name])
    again = json.loads(distq(*job(source, plain, text_file, 1), "--json")[1])
    assert again["quality"]["kl"] == pytest.approx(made["quality"]["kl"], rel=1e-3)


@pytest.mark.parametrize(
    ("given", "stops"),
    [
        ("converted", 2),
        *(pytest.param(one, 10, marks=pytest.mark.slow) for one in ("converted", "plainly")),
    ],
)
def test_a_stop_at_any_moment_leaves_a_checkpoint_that_is_no_worse(
    request, text_file, given, stops
):
    (source, plain), draws = request.getfixturevalue(given)(), random.Random(0)
    start, log = fresh_kl(source, plain), places.log_file(plain)
    asked = [*job(source, plain, text_file, 600), "--mlx-path", plain]
    quick = "from distq.training import clock; clock._LOT_SECONDS = 3"
    quick += "; from distq.plan import training; training._ROUND_SECONDS = 0.2"
    quick += "; from tests import tiny; tiny.short_passes().start()"
    code = f"import sys, distq.cli; distq.backend.prepare(); {quick}; sys.exit(distq.cli.main())"

    def openings():
        return log.read_text().count("a held-out KL of") if log.exists() else 0

    for stop in range(stops):
        before = openings()
        with subprocess.Popen([sys.executable, "-c", code, *map(str, asked)]) as process:
            while openings() == before:
                assert process.poll() is None
                time.sleep(0.05)
            time.sleep(draws.uniform(0, 2.5))
            process.send_signal((signal.SIGINT, signal.SIGKILL)[stop % 2])
        assert fresh_kl(source, plain) <= start


@pytest.mark.parametrize(
    ("name", "macs", "count"),
    [("Llama-3-8B", "m4-pro:32GB", 1), ("Llama-3-70B", "m4-max:64GB x4, ethernet", 4)],
)
def test_real_sizes_are_planned_in_memory(distq, tmp_path, name, macs, count):
    for folder, more in (("source", {}), ("q4", {"quantization": {"bits": 4, "group_size": 64}})):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(SHAPES[name][1] | more))
        tiny.save_tokenizer(tmp_path / folder)
    flags = ["--source", tmp_path / "source", "--dry-run", "--plan-for", macs, "--json"]
    status, out, err = distq("improve", tmp_path / "q4", "--time", "8h", *flags)
    assert (status, "tokens an hour" in err) == (0, True), err
    planned = json.loads(out)["ranks"]
    assert [(r["spilled_bytes"], r["peak_bytes"] < r["max_memory_bytes"]) for r in planned] == [
        (0, True)
    ] * count
    assert (json.loads(out)["round_seconds"] > 180) == (count > 1)
    assert [round(r["source_bytes"] / 1e9) for r in planned] == [0, 141, 141, 141][:count]


def test_a_small_disk_is_refused_before_any_work(
    distq, converted, text_file, tmp_path, monkeypatch
):
    source, plain = converted()
    size = (plain / "model.safetensors").stat().st_size
    usage = shutil.disk_usage(tmp_path)._replace(free=3 * size // 2)  # a copy fits, but not two
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for flags in ([], ["--dry-run"]):
        asked = *job(source, plain, text_file, 8), "--mlx-path", tmp_path / "out", *flags
        status, _, err = distq(*asked)
        assert (status, "is free. Free some" in err) == (1, True), err
    assert list(tmp_path.iterdir()) == [places.log_file(tmp_path / "out")]


def test_the_source_writes_no_text_beside_a_mix(distq, converted, text_file, tmp_path):
    (other := tmp_path / "other.txt").write_text(tiny.prose(5000, seed=1))
    status, _, err = distq(*job(*converted(), text_file, 8), "--data", other)
    assert (status, "self:" in err) == (0, False), err
