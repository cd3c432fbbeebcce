import shutil

import pytest

from distq.checkpoint import writer
from distq.run import destination
from distq.run.workspace import Workspace
from tests import tiny


@pytest.fixture
def room(tmp_path, llama, text_file, monkeypatch):
    """A source, data and a hub cache, each inside a folder that looks like a model."""
    for parent in ("a", "b", "c"):
        shutil.copytree(llama, tmp_path / parent)
    shutil.copytree(llama, tmp_path / "a" / "source")
    shutil.copy(text_file, tmp_path / "b" / "text.txt")
    (tmp_path / "c" / "hub").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "c" / "hub"))
    (tmp_path / "link").symlink_to(tmp_path / "a" / "source")
    return tmp_path


@pytest.mark.parametrize(
    ("output", "role"),
    [
        *((path, "the source") for path in ("a/source", "a", "a/source/out", "link", "link/out")),
        ("b/../a/source", "the source"),
        ("b", "the data"),
        ("b/text.txt", "the data"),
        *((path, "the hub's cache") for path in ("c", "c/hub", "c/hub/out")),
    ],
)
def test_an_output_that_overlaps_an_input_is_refused(distq, room, output, role):
    before = tiny.contents(room)
    job = tiny.job(room / "a/source", room / output, room / "b/text.txt")
    status, _, err = distq(*job, "--overwrite")
    assert status == 1
    assert f"overlaps {role}" in err
    assert tiny.contents(room) == before


def test_an_output_that_holds_the_targets_of_the_source_links_is_refused(distq, room, text_file):
    (room / "linked").mkdir()
    for file in (room / "b").iterdir():
        (room / "linked" / file.name).symlink_to(file)
    status, _, err = distq(*tiny.job(room / "linked", room / "b", text_file), "--overwrite")
    assert (status, "overlaps the source" in err) == (1, True)


def test_overwrite_is_needed_and_replaces_only_a_model(distq, quantize, llama, text_file, tmp_path):
    out, _ = quantize(llama)
    status, _, err = distq(*tiny.job(llama, out, text_file), "--bits", 3)
    assert (status, "--overwrite" in err) == (1, True)

    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_text("meow")
    status, _, err = distq(*tiny.job(llama, tmp_path / "photos", text_file), "--overwrite")
    assert (status, "holds no model" in err) == (1, True)
    assert (tmp_path / "photos" / "cat.jpg").read_text() == "meow"


@pytest.mark.parametrize("can_swap", [True, False])
def test_overwrite_leaves_no_stale_shard(quantize, llama, monkeypatch, can_swap):
    out, _ = quantize(llama)
    shutil.copy(out / "model.safetensors", out / "model-stale.safetensors")
    if not can_swap:
        monkeypatch.setattr(destination, "_swap", lambda *_: False)
    quantize(llama, "--bits", 3, "--overwrite")
    assert [shard.name for shard in out.glob("*.safetensors")] == ["model.safetensors"]
    assert '"bits": 3' in (out / "config.json").read_text()


def test_a_failed_write_leaves_the_old_model_and_no_new_one(
    distq, quantize, llama, text_file, tmp_path, monkeypatch
):
    out, _ = quantize(llama)
    before = tiny.contents(out)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "write_small_files", full_disk)
    for target in (out, tmp_path / "new"):
        status, _, err = distq(*tiny.job(llama, target, text_file), "--bits", 3, "--overwrite")
        assert (status, "No space left" in err) == (1, True)
    assert tiny.contents(out) == before
    assert not (tmp_path / "new").exists()


def test_two_jobs_cannot_share_an_output(distq, llama, text_file, tmp_path):
    other = Workspace(tmp_path / "out")
    other.open()
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert (status, "Another distq job" in err) == (1, True)
    assert other.folder.exists()
    other.close()
