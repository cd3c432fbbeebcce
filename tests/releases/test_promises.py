"""What a release offered still works, and what it stored still opens. See record.py."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from distq.checkpoint import places
from tests import stock, tiny
from tests.releases import record

HERE = Path(__file__).parent
RELEASES = sorted(journal.parent.name for journal in HERE.glob("*/journal"))
WITH_AN_API = sorted(file.parent.name for file in HERE.glob("*/surface.txt"))
# Defaults that now follow the model. CHANGELOG.md has the upgrade steps.
NEW_DEFAULTS = ("num_samples=128", "group_size=64")


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The release's files, in the current folder."""
    shutil.copytree(record.INPUTS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def job(stored):
    """The command that the release was recorded with."""
    return [
        *record.JOB,
        *(flag for f in stored.glob("flags.txt") for flag in f.read_text().split()),
    ]


def test_the_releases_are_found():
    assert {"080b8c5", "a46b33e", "bf200e6", "bf200e6-no-awq"} <= set(RELEASES)
    assert {"a46b33e", "bf200e6"} <= set(WITH_AN_API)


@pytest.mark.parametrize("release", WITH_AN_API)
def test_flags_names_keys_and_statuses_are_kept(stored):
    gone = set((stored / "surface.txt").read_text().splitlines()) - set(record.surface())
    assert gone == {
        f"argument: {f}({old})" for f in ("quantize", "dry_run") for old in NEW_DEFAULTS
    }


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_is_verified_and_known_as_its_jobs_result(stored, job, distq):
    made = json.loads((stored / "checkpoint/distq.json").read_text())["report"]
    flags = ["--source", "source", "--data", "text.txt", "--num-samples", 2, "--json"]
    status, out, err = distq("verify", "checkpoint", *flags)
    assert status == 0, err
    assert [b["losses"] for b in json.loads(out)["blocks"]] == [b["losses"] for b in made["blocks"]]
    before = tiny.contents(stored / "checkpoint")
    status, _, err = distq(*job, "--mlx-path", "checkpoint")
    assert (status, "already holds the result" in err) == (0, True), err
    assert tiny.contents(stored / "checkpoint") == before


@pytest.mark.parametrize("release", RELEASES)
def test_a_journal_keeps_its_windows_precisions_and_parts_and_is_finished(stored, job, distq):
    block = mx.load("journal/block-0.safetensors")
    mx.eval(block)
    (stored / "journal").rename(places.work_folder(stored / "out"))
    status, _, err = distq(*job, "--mlx-path", "out")
    assert (status, "Block  0  from the journal" in err) == (0, True), err
    written = mx.load("out/model.safetensors")
    assert all(mx.array_equal(written[name], array) for name, array in block.items())

    def of(folder, file, *keys):
        found = json.loads((stored / folder / file).read_text())
        for key in keys:
            found = found[key]
        return found

    for facts in (
        ("config.json", "quantization"),
        ("distq.json", "report", "calibration", "sha256"),
        ("distq.json", "report", "recipe", "tesseraq_steps"),
        ("distq.json", "report", "recipe", "awq"),
    ):
        assert of("out", *facts) == of("checkpoint", *facts)
    windows = np.arange(96).reshape(3, 32)
    assert stock.kl("source", "out", windows) < 1.5 * stock.kl("source", "checkpoint", windows)


@pytest.mark.parametrize("release", RELEASES)
def test_a_journal_is_not_taken_for_another_job(stored, job, distq):
    (stored / "journal").rename(places.work_folder(stored / "out"))
    status, _, err = distq(*job, "--mlx-path", "out", "--tesseraq-steps", 3)
    assert (status, "--tesseraq-steps was" in err) == (1, True), err


@pytest.mark.parametrize("release", WITH_AN_API)
def test_a_prompt_cache_continues_its_prompt(stored, distq):
    ask = ["generate", "-m", "checkpoint", "--max-tokens", 4, "--json"]
    cached = json.loads(distq(*ask, "-p", " dame", "--prompt-cache-file", "cache.safetensors")[1])
    whole = json.loads(distq(*ask, "-p", "dame kilo dame")[1])
    assert cached["cached_tokens"] > 0 and cached["text"] == whole["text"]
