import pytest

from tests import tiny

NAME = "lab/tiny-4bit"


@pytest.fixture
def upload(distq, llama, text_file, tmp_path):
    def run(*flags, to=NAME):
        job = tiny.job(llama, tmp_path / "out", text_file)
        status, _, err = distq(*job, "--preset", "nearest", "--upload-repo", to, *flags)
        return status, " ".join(err.split())

    return run


def test_a_new_repository_is_private_until_whole_and_a_shard_is_sent_once(
    upload, stand_in, tmp_path
):
    stand_in.refuses_commits = True
    status, err = upload()
    assert (status, "carries on" in err) == (1, True)
    assert stand_in.repositories[NAME] == {"private": True, "files": {}}

    stand_in.refuses_commits = False
    (tmp_path / "out/diary.txt").write_text("mine")
    assert upload()[0] == 0
    there, here = stand_in.repositories[NAME], tiny.contents(tmp_path / "out")
    assert (there["private"], stand_in.received) == (False, 1)
    assert f"--model {NAME} ".encode() in there["files"].pop("README.md")
    assert there["files"] == {
        n: data for n, data in here.items() if n not in ("diary.txt", "README.md")
    }
    assert upload()[0] == 0  # its own result is no other model


def test_a_model_is_replaced_only_if_asked_and_its_repository_stays_private(
    upload, stand_in, tmp_path
):
    old = {"model-00001-of-00002.safetensors": b"old", "config.json": b"{}", "notes.md": b"stay"}
    stand_in.repositories[NAME] = {"private": True, "files": dict(old)}
    status, err = upload()
    assert (status, "--overwrite" in err, (tmp_path / "out").exists()) == (1, True, False)
    assert stand_in.repositories[NAME]["files"] == old

    assert upload("--overwrite")[0] == 0
    there = stand_in.repositories[NAME]
    assert there["private"] and there["files"].keys() & old.keys() == {"config.json", "notes.md"}


@pytest.mark.parametrize(
    ("token", "name", "said"),
    [
        ("expired", NAME, "hf auth login"),
        ("reads", NAME, "may not write"),
        ("writes", "stranger/tiny", "may not write"),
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
