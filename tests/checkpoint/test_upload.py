import json

import pytest

from distq.evaluate.review import Reviewer
from tests import tiny
from tests.sources.test_adapter import peft

NAME, SOURCE = "lab/tiny-4bit", "lab/tiny"


@pytest.fixture
def upload(distq, llama, text_file, tmp_path):
    def run(*flags, to=NAME, model=llama):
        job = tiny.job(model, tmp_path / "out", text_file)
        status, out, err = distq(*job, "--preset", "nearest", "--upload-repo", to, *flags)
        return status, " ".join((err + out).split())

    return run


@pytest.fixture
def hub_source(stand_in, llama):
    stand_in.repositories[SOURCE] = {"private": False, "files": tiny.contents(llama)}
    return stand_in.repositories[SOURCE]


def test_an_upload_is_whole_or_nothing_and_a_shard_is_sent_once(upload, stand_in, tmp_path):
    stand_in.refuses_commits = True
    status, err = upload()
    assert (status, "Try again later" in err, "carries on" in err) == (1, True, True)
    assert stand_in.repositories[NAME] == {"private": True, "files": {}}

    stand_in.refuses_commits = False
    (tmp_path / "out/diary.txt").write_text("mine")
    assert upload()[0] == 0
    there, here = dict(stand_in.repositories[NAME]["files"]), tiny.contents(tmp_path / "out")
    assert stand_in.received == 1
    assert f"--model {NAME} ".encode() in there.pop("README.md")
    assert there == {n: data for n, data in here.items() if n not in ("diary.txt", "README.md")}
    status, err = upload()  # its own result is no other model
    assert (status, "Kept as they are" in err) == (0, False)


@pytest.mark.parametrize(
    ("source", "flags", "visibility"),
    [
        ({}, [], "public"),
        ({}, ["--no-public"], "private"),
        ({}, ["--adapter-path"], "private"),
        ({"private": True}, [], "private"),
        ({"gated": "manual"}, [], "private"),
        ({"private": True}, ["--public"], "public"),
        (None, [], "private"),
        (None, ["--public"], "public"),
    ],
)
def test_a_new_repository_is_no_more_public_than_what_it_was_made_from(
    upload, stand_in, hub_source, llama, tmp_path, source, flags, visibility
):
    hub_source |= source or {}
    flags = [*flags, peft(tmp_path / "adapter")] if "--adapter-path" in flags else flags
    status, said = upload(*flags, model=llama if source is None else SOURCE)
    assert (status, stand_in.repositories[NAME]["private"]) == (0, visibility == "private"), said
    assert f"Uploaded to {NAME}, which is {visibility}" in said


def test_a_repository_that_the_user_made_private_stays_so(upload, stand_in, hub_source):
    stand_in.refuses_to_create = True
    status, err = upload("--public", model=SOURCE)
    assert (status, "No more today" in err) == (1, True)
    stand_in.repositories[NAME] = {"private": True, "files": {"README.md": b"---\na: b\n---\n"}}
    assert upload("--public", model=SOURCE)[0] == 0
    there = stand_in.repositories[NAME]
    assert there["private"] and b"## Quality" in there["files"]["README.md"]


def test_a_private_source_goes_into_a_public_repository_only_if_asked(upload, stand_in, hub_source):
    hub_source["private"], stand_in.repositories[NAME] = True, {"private": False, "files": {}}
    status, err = upload(model=SOURCE)
    assert (status, "--public" in err, "Quantizing" in err) == (1, True, False)
    assert upload("--public", model=SOURCE)[0] == 0


@pytest.mark.parametrize(
    ("is_local", "name"), [(False, SOURCE), (False, "lab/Tiny"), (True, SOURCE)]
)
def test_the_source_is_never_replaced_nor_is_any_model_of_anothers(
    upload, hub_source, llama, is_local, name
):
    status, err = upload("--overwrite", to=name, model=llama if is_local else SOURCE)
    assert (status, "Quantizing" in err) == (1, False)
    assert ("did not put there" if is_local else "is the source") in err
    assert hub_source["files"] == tiny.contents(llama)


def test_the_users_files_and_edits_stay_and_only_distqs_own_are_removed(
    upload, stand_in, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("distq.checkpoint.shards.SHARD_BYTES", 100_000)
        assert upload()[0] == 0
    files = stand_in.repositories[NAME]["files"]
    shards = [name for name in files if name.startswith("model-")]
    added = dict.fromkeys(("a/adapters.safetensors", "q8.gguf", "generation_config.json"), b"mine")
    edited = {name: files[name] + b" " for name in ("README.md", "config.json", shards[0])}
    files |= added | edited

    status, err = upload()
    assert (status, "Kept as they are" in err) == (0, True)
    assert (added | edited).items() <= files.items()

    assert upload("--bits", 3, "--overwrite")[0] == 0
    assert added.items() <= files.items() and files.keys().isdisjoint(shards)
    assert json.loads(files["config.json"])["quantization"]["bits"] == 3


def test_another_checkpoint_is_replaced_only_if_asked(upload, stand_in, tmp_path):
    assert upload()[0] == 0
    before = dict(stand_in.repositories[NAME]["files"])
    status, err = upload("--bits", 3, "--mlx-path", tmp_path / "three")
    assert (status, "--overwrite" in err, (tmp_path / "three").exists()) == (1, True, False)
    assert stand_in.repositories[NAME]["files"] == before


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_is_damaged_after_the_review_is_not_sent(
    upload, stand_in, tmp_path, monkeypatch, name
):
    review, file = Reviewer.review, tmp_path / "out" / name

    def then_damage(*arguments):
        found = review(*arguments)
        file.unlink() if "token" in name else file.write_bytes(file.read_bytes()[:-9] + bytes(9))
        return found

    monkeypatch.setattr(Reviewer, "review", then_damage)
    status, err = upload()
    assert (status, "nothing is uploaded" in err, stand_in.repositories) == (1, True, {})


@pytest.mark.parametrize(
    ("token", "name", "said"),
    [
        ("expired", NAME, "hf auth login"),
        ("reads", NAME, "may not write"),
        ("writes", "stranger/tiny", "may not write"),
        ("writes", "former/tiny", "may not write"),
        ("writes", "lab/two words", "Give a name like"),
        ("writes", "tiny", "has no owner"),
    ],
)
def test_the_token_and_the_name_are_checked_before_the_job(
    upload, stand_in, tmp_path, monkeypatch, token, name, said
):
    monkeypatch.setenv("HF_TOKEN", token)
    status, err = upload(to=name)
    assert status and said in err and "Quantizing" not in err
    assert not stand_in.repositories and not (tmp_path / "out").exists()


def test_a_checkpoint_that_fails_a_gate_is_kept_and_not_uploaded(upload, stand_in, tmp_path):
    status, err = upload("--max-kl", 0, "--max-tokens", 0, to="team/tiny")
    assert (status, "is not uploaded" in err) == (3, True)
    assert not stand_in.repositories and (tmp_path / "out/config.json").exists()
