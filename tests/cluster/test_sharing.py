"""Ranks that lack the source, and ranks that each take a run of blocks."""

import json
import shutil

import pytest

from distq.checkpoint import places
from distq.events import ignore
from distq.run.preparation import read_corpus
from distq.settings import QuantizeSettings
from distq.sources.headers import places_in
from distq.sources.locating import locate
from tests import ranks, stock, tiny


def far(count, job, *flags, fails_at="-"):
    return ranks.run(count, "-m", "tests.cluster.far_job", fails_at, *job, *flags)


def usage(output):
    records = map(json.loads, places.log_file(output).read_text().splitlines())
    return [record for record in records if record["event"] == "usage"][-1]


@pytest.mark.bytewise
def test_runs_of_blocks_give_the_same_bytes_when_resumed_on_any_ranks(
    make_model, distq, text_file, tmp_path
):
    model = make_model("mixtral", num_hidden_layers=3)
    flags = ["--num-samples", 6, "--tesseraq-steps", 1, "--sensitivity", "--bits", 3]
    whole, again, alone = (
        [*tiny.job(model, tmp_path / name, text_file), *flags] for name in ("whole", "again", "one")
    )
    done = far(2, whole, "--parallel", "blocks", "--json")
    assert "blocks, 2 runs at once" in done.stderr, done.stderr
    report = json.loads(done.stdout)
    assert [len(block["losses"]) for block in report["blocks"]] == [3] * 3

    assert far(2, again, "--parallel", "blocks", fails_at="block-0").returncode
    shutil.copytree(*(places.work_folder(tmp_path / name) for name in ("again", "one")))
    assert "Block  0  from the journal" in far(2, again, "--parallel", "blocks").stderr
    status, _, err = distq(*alone)
    assert (status, "Block  0  from the journal" in err, "2 runs in turn" in err) == (0, True, True)
    for name in ("again", "one"):
        assert tiny.contents(tmp_path / name) == tiny.contents(tmp_path / "whole")


def test_ranks_that_lead_together_pass_the_source_on_and_score_what_is_stored(
    make_model, distq, text_file, tmp_path
):
    model, output = make_model(num_hidden_layers=8, tie_word_embeddings=True), tmp_path / "out"
    flags = ["--parallel", "blocks", "--distill-steps", 2, "--num-samples", 32, "--json"]
    done = far(4, tiny.job(model, output, text_file), *flags, "--embed-bits", 8)
    assert done.returncode == 0, done.stderr
    sent = usage(output)["sent_bytes"]
    assert sent[1] > (model / "model.safetensors").stat().st_size  # rank 1 serves ranks 2 and 3
    report = json.loads(done.stdout)
    text = QuantizeSettings(model="m", data=str(text_file), num_samples=32, sequence_length=48)
    kl = stock.kl(model, output, read_corpus(text, locate(str(model)), ignore).windows[32:, :-1])
    assert report["quality"]["kl"] == pytest.approx(kl, rel=0.01)


@pytest.mark.bytewise
def test_experts_have_owners_and_a_far_source_gives_the_bytes_of_a_near_one(
    make_model, quantize, text_file, tmp_path
):
    model = make_model("mixtral", num_hidden_layers=1, num_local_experts=16, intermediate_size=64)
    near, away = (tiny.job(model, tmp_path / name, text_file) for name in ("near", "far"))
    done = ranks.distq(2, *near, "--json")
    assert far(2, away).returncode == 0
    assert tiny.contents(tmp_path / "near") == tiny.contents(tmp_path / "far")
    more = usage(tmp_path / "far")["sent_bytes"][0] - usage(tmp_path / "near")["sent_bytes"][0]
    assert more == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.02)
    (two,), (one,) = json.loads(done.stdout)["blocks"], quantize(model)[1]["blocks"]
    assert two["losses"] == pytest.approx(one["losses"], rel=0.1)
    assert list(map(sum, two["coverage"].values())) == list(map(sum, one["coverage"].values()))


def with_copy(count, copy, job, *flags):
    return ranks.run(count, "-m", "tests.cluster.copied_job", copy, *job, *flags)


def wrong_in_block_0(model, tmp_path):
    file = shutil.copytree(model, tmp_path / "other") / "model.safetensors"
    (start,) = (at for name, at, _ in places_in(file) if name.endswith(".0.mlp.up_proj.weight"))
    data = bytearray(file.read_bytes())
    data[start] ^= 1
    file.write_bytes(data)
    return file.parent


@pytest.mark.parametrize("mode", ["data", pytest.param("blocks", marks=pytest.mark.slow)])
def test_a_copy_that_differs_where_no_sample_looks_is_refused(llama, text_file, tmp_path, mode):
    job = tiny.job(llama, tmp_path / "out", text_file)
    done = with_copy(2, wrong_in_block_0(llama, tmp_path), job, "--parallel", mode)
    assert done.returncode == 1 and "In block-0, rank 1 on" in done.stderr, done.stderr


@pytest.mark.bytewise
def test_workers_forward_during_the_survey_what_rank_0_would_and_are_checked(
    make_model, distq, text_file, tmp_path
):
    model, flags = make_model(num_hidden_layers=3), ["--parallel", "blocks", "--shares", "1,1,1"]
    ahead, alone = (
        [*tiny.job(model, tmp_path / name, text_file), "--sensitivity"] for name in ("ahead", "one")
    )
    # Block 0 is not in rank 2's own run.
    refused = with_copy(3, wrong_in_block_0(model, tmp_path), alone, *flags)
    assert refused.returncode == 1 and "In block-0, rank 2 on" in refused.stderr, refused.stderr
    status, _, err = distq(*alone)
    assert (status, "3 runs in turn" in err) == (0, True), err
    done = with_copy(3, model, ahead, *flags)
    assert done.returncode == 0, done.stderr
    assert tiny.contents(tmp_path / "ahead") == tiny.contents(tmp_path / "one")


@pytest.mark.slow
@pytest.mark.bytewise
def test_sizes_share_a_pass_by_blocks_and_each_has_the_bytes_that_it_has_alone(
    make_model, text_file, tmp_path
):
    model, flags = make_model(num_hidden_layers=3), ["--parallel", "blocks", "--shares", "1,1"]
    both = far(2, tiny.job(model, tmp_path / "both", text_file), *flags, "--bits", "2,3")
    assert both.returncode == 0 and "passes over the source" not in both.stderr, both.stderr
    assert both.stderr.count("blocks, 2 runs at once") == 2
    assert far(2, tiny.job(model, tmp_path / "one", text_file), *flags, "--bits", 3).returncode == 0
    (shard,) = (tmp_path / "both").glob("*3bit/model.safetensors")
    assert shard.read_bytes() == (tmp_path / "one/model.safetensors").read_bytes()
