"""A checkpoint that bf200e6 made holds what may not be published, and is cleaned before it is."""

import json
import shutil

import mlx.core as mx
import pytest

from distq.checkpoint.provenance import read_provenance
from distq.sources.identity import identity
from distq.sources.locating import locate
from tests import tiny
from tests.releases import record
from tests.sources.saving import arrays_of, assert_same

HEAD = {"model.mtp.fc.weight": mx.ones((4, 8))}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The recorded checkpoint, with the leaks that other inputs gave that release."""
    shutil.copytree(record.INPUTS, tmp_path, dirs_exist_ok=True)
    out = shutil.copytree(record.INPUTS.parent / "bf200e6/checkpoint", tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    for folder in (out, tmp_path / "source"):
        (folder / "build_vocab.py").write_text("secret")
    for name in ("distq.json", "README.md"):
        text = (out / name).read_text().replace("`text.txt`", "`/secret/*.txt`")
        (out / name).write_text(text.replace('"text.txt"', '"/secret/*.txt"'))
    edit(out, lambda made: made["files"].append("build_vocab.py"))
    return out


def edit(out, change):
    change(made := json.loads((out / "distq.json").read_text()))
    (out / "distq.json").write_text(json.dumps(made))


def test_it_is_published_without_its_leaks_and_still_knows_its_text(old, distq, stand_in):
    marks, weights = read_provenance(old).calibration_marks, tiny.contents(old)["model.safetensors"]
    status, _, err = distq(*record.JOB, "--mlx-path", old, "--upload-repo", "lab/a")
    assert (status, "adapters do not fit" in " ".join(err.split())) == (0, True), err
    files = stand_in.repositories["lab/a"]["files"]
    assert files["model.safetensors"] == weights and "tokenizer.json" in files
    assert not any(leak in b"".join(files.values()) for leak in (b"secret", marks.encode()))
    assert read_provenance(old).calibration_marks == marks


@pytest.mark.parametrize("is_damaged", [False, True])
def test_its_draft_head_moves_out_unless_that_would_lose_something(
    old, distq, monkeypatch, is_damaged
):
    # mlx-lm's Llama drops no draft head, as the types that have one do.
    monkeypatch.setattr(
        "mlx_lm.models.llama.Model.sanitize",
        lambda _, weights: {name: a for name, a in weights.items() if name not in HEAD},
    )
    source = old.parent / "source"
    mx.eval(arrays := arrays_of(source))
    mx.save_safetensors(str(source / "model.safetensors"), arrays | HEAD)
    edit(old, lambda made: made["job"].update(identity(locate(str(source)))))
    mx.save_safetensors(str(old / "mtp.safetensors"), {n: a + is_damaged for n, a in HEAD.items()})

    status, _, err = distq(*record.JOB, "--mlx-path", old)
    assert (status, (old / "mtp.safetensors").exists()) == (int(is_damaged), is_damaged), err
    if is_damaged:
        (old / "mtp.safetensors").unlink()
        assert distq(*record.JOB, "--mlx-path", old)[0] == 0
    assert_same(arrays_of(old.parent / "out-MTP"), HEAD)
