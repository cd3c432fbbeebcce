import json
import re
from xml.etree import ElementTree

import pytest

from distq import job as quantization
from distq.stages import survey
from tests import ranks, tiny


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.mark.bytewise
def test_sizes_share_one_pass_survive_a_kill_and_equal_their_own_jobs(
    distq, quantize, make_model, text_file, tmp_path, monkeypatch, stand_in
):
    source = make_model(tie_word_embeddings=True)
    job = [*tiny.job(source, tmp_path / "all", text_file), "--bits", "3, 8", "--json"]
    three, eight, four = (tmp_path / "all" / f"{source.name}-{bits}bit" for bits in (3, 8, 4))

    with tiny.interrupted_after("block-0"):  # of the first size alone
        assert distq(*job)[0] == 130
    passes = counted(monkeypatch, quantization, "run_source")
    status, out, err = distq(*job)
    assert (status, len(passes), err.count("from the journal")) == (0, 2, 1), err
    made = json.loads(out)["checkpoints"]
    assert [one["checkpoint"] for one in made] == [str(three), str(eight)]
    assert made[0]["held_out"] == made[1]["held_out"]
    assert weights(three) == weights(quantize(source, "--bits", 3, name="three")[0])
    assert weights(eight) == weights(quantize(source, "--bits", 8, "--no-correction")[0])

    status, _, err = distq(*job, "--bits", "3,4,8", "--upload-repo", "lab")
    assert (status, err.count("already holds"), "the last holds" in err) == (0, 2, True), err
    card = (three / "README.md").read_text()
    assert card.count("## Sizes") == 1 and f"(https://huggingface.co/lab/{four.name})" in card
    assert all(f"{one['quality']['kl']:.4f}" in card for one in made)
    lines = ElementTree.parse(three / "sizes.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [3, 3]  # ours, and the baseline
    assert stand_in.repositories[f"lab/{four.name}"]["files"]["model.safetensors"] == weights(four)


def test_targets_share_one_survey(distq, llama, text_file, tmp_path, monkeypatch):
    surveys = counted(monkeypatch, survey, "survey")
    job = tiny.job(llama, tmp_path, text_file)
    status, out, err = distq(*job, "--preset", "nearest", "--target-bits", "3.5,4.5", "--json")
    assert (status, len(surveys)) == (0, 1), err
    found = [one["bits_per_weight"] for one in json.loads(out)["checkpoints"]]
    assert 3.4 < found[0] <= 3.5 and 4.4 < found[1] <= 4.5
    assert (tmp_path / f"{llama.name}-3.5bpw/config.json").exists()


def test_two_ranks_make_sizes_in_two_bases_by_blocks(make_model, text_file, tmp_path):
    job = [*tiny.job(make_model(spiky=True), tmp_path, text_file), "--parallel", "blocks"]
    done = ranks.distq(2, *job, "--bits", "4,6", "--rotation", "--json")
    assert done.returncode == 0 and "2 passes" in done.stderr, done.stderr
    assert done.stderr.count("Basis: rotated") == 1
    coarse, fine = (one["quality"]["kl"] for one in json.loads(done.stdout)["checkpoints"])
    assert fine < coarse / 3 < 0.05


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--bits", "3,7"], "--bits 7 is not supported"),
        (["--bits", "3,3"], "twice"),
        (["--bits", "3,"], "is not a size"),
        (["--bits", "3,4", "--target-bits", 3], "in one list"),
        (["--sizes", "4bit,big"], "'big' is not a size"),
    ],
)
def test_a_wrong_list_is_refused(distq, llama, text_file, tmp_path, flags, said):
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert (status, said in err) == (2, True), err


def test_sizes_that_held_out_different_text_are_scored_again_on_one(
    distq, llama, text_file, tmp_path
):
    job = [*tiny.job(llama, tmp_path, text_file), "--preset", "nearest", "--json"]
    first = json.loads(distq(*job, "--sizes", "4bit,8bit")[1])["checkpoints"][0]
    for is_scored_again in (True, False):
        status, out, err = distq(*job, "--sizes", "4bit,8bit,5bpw")
        assert (status, "scored again" in err) == (0, is_scored_again), err
    made = json.loads(out)["checkpoints"]
    assert len({one["held_out"]["sha256"] for one in made} - {first["held_out"]["sha256"]}) == 1
    card = (tmp_path / f"{llama.name}-4bit/README.md").read_text()
    assert card.count(f"{made[0]['quality']['kl']:.4f}") == 2
    assert first["held_out"]["sha256"][:12] not in card


def test_a_card_links_only_to_sizes_that_were_published(
    distq, llama, text_file, tmp_path, stand_in
):
    job = [*tiny.job(llama, tmp_path, text_file), "--preset", "nearest", "--max-tokens", 0]
    assert distq(*job, "--bits", "2,6,8", "--max-kl", 0.05, "--upload-repo", "lab/a")[0] == 3
    assert stand_in.repositories.keys() == {"lab/a-6bit", "lab/a-8bit"}
    card = stand_in.repositories["lab/a-6bit"]["files"]["README.md"].decode()
    assert re.findall(r"\]\((.*?)\)", card) == ["https://huggingface.co/lab/a-8bit", "sizes.svg"]
