import os
import random
import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

from distq.checkpoint import places, writer
from distq.run import destination
from tests import tiny

USERS = {".git/objects/a": b"1", ".gitattributes": b"2", "notes.md": b"3", "runs/a.txt": b"4"}
QUICK = ("--preset", "nearest", "--num-samples", 1, "--sequence-length", 8)


def of_the_model(folder):
    found = tiny.contents(folder) if folder.exists() else {}
    return {k: v for k, v in found.items() if k not in USERS and not k.startswith(".distq")}


@pytest.mark.parametrize(
    ("flags", "swaps"),
    [
        ([], True),
        (["--restart"], False),
        (["--overwrite"], False),
        (["--overwrite", "--restart"], True),
    ],
)
@pytest.mark.bytewise
def test_a_stop_at_any_write_or_rename_loses_nothing(
    distq, make_model, text_file, tmp_path, monkeypatch, flags, swaps
):
    """What a kill would leave is copied as the job passes each moment, and then run again."""
    room, out, source = tmp_path / "room", tmp_path / "room/out", make_model(num_hidden_layers=1)
    job = [*tiny.job(source, out, text_file), *QUICK]
    users = USERS if "--overwrite" in flags else {k: v for k, v in USERS.items() if k[0] == "."}
    if "--overwrite" in flags:
        assert distq(*job, "--bits", 2)[0] == 0
    for name, content in users.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
    old, moments = of_the_model(out), {}
    if not swaps:  # as on a mount point, or a disk that cannot
        monkeypatch.setattr(destination, "_swap", lambda *_: False)

    def copying(operation):
        def watched(*arguments, **options):
            try:
                return operation(*arguments, **options)
            finally:
                state = {k: v for k, v in tiny.contents(room).items() if "distq.jsonl" not in k}
                moments.setdefault(repr(sorted((k, hash(v)) for k, v in state.items())), state)

        return watched

    with monkeypatch.context() as patch:
        for owner, name in (
            *((os, name) for name in ("rename", "replace", "unlink", "link", "fsync")),
            (destination, "_swap"),
            (writer, "save_arrays"),
        ):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        assert distq(*job, *flags)[0] == 0
    new = of_the_model(out)
    assert len(moments) > 20 and new != old

    for state in moments.values():
        assert all(state[f"out/{name}"] == content for name, content in users.items())
        model = {k[4:]: v for k, v in state.items() if k.startswith("out/") and k[4:] not in USERS}
        model = {k: v for k, v in model.items() if not k.startswith(".distq")}
        assert model in (old, new) or (not swaps and "config.json" not in model)
    states = list(moments.values())
    for state in states if os.getenv("DISTQ_ALL_MOMENTS") else random.Random(0).sample(states, 8):
        shutil.rmtree(room)
        places.work_folder(out).mkdir(parents=True)
        for name, content in state.items():
            (room / name).parent.mkdir(parents=True, exist_ok=True)
            (room / name).write_bytes(content)
        status, _, err = distq(*job, *flags)
        assert status == 0, err
        assert tiny.contents(out) == new | users and not places.work_folder(out).exists()


@pytest.fixture
def stopped(distq, llama, text_file, tmp_path, monkeypatch):
    """A job that was stopped after its first block, and its source."""
    source = shutil.copytree(llama, tmp_path / "source")
    job = [*tiny.job(source, tmp_path / "out", text_file), *QUICK]
    with monkeypatch.context() as patch:
        patch.setattr("distq.sources.identity._SAMPLE_BYTES", 8)
        patch.setattr("distq.sources.identity._SAMPLES", 1)
        with tiny.interrupted_after("block-0"):
            assert distq(*job)[0] == 130
        yield job, source


@pytest.mark.parametrize(
    "slip", [["--layer-bits", "*.wq=4"], ["--data", "./absent.txt"], ["--sequence-length", 999]]
)
def test_a_restart_that_cannot_start_keeps_the_journal(distq, stopped, slip):
    assert distq(*stopped[0], "--restart", *slip)[0] != 0
    assert "from the journal" in distq(*stopped[0])[2]


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight", None])
def test_a_source_that_changed_is_not_mixed_with_the_old(distq, stopped, name):
    job, source = stopped
    if name is None:
        (source / "chat_template.jinja").write_text("{{ messages }}")
    else:
        file = source / "model.safetensors"
        row = bytes(memoryview(mx.load(str(file))[name][5].view(mx.uint8)))
        file.write_bytes(file.read_bytes().replace(row, row[2:] + row[:2]))
    status, _, err = distq(*job)
    assert (status, "weights have changed" in err) == (1, name is not None), err
    assert "--restart" in err and distq(*job, "--restart")[0] == 0


@pytest.mark.bytewise
def test_a_damaged_shard_is_not_called_done(distq, quantize, llama, text_file):
    out, _ = quantize(llama, *QUICK)
    whole = (out / "model.safetensors").read_bytes()
    (out / "model.safetensors").write_bytes(whole[:-100] + bytes(100))
    status, _, err = distq(*tiny.job(llama, out, text_file), *QUICK)
    assert (status, "damaged" in err, "--overwrite" in err) == (1, True, True)
    quantize(llama, *QUICK, "--overwrite")
    assert (out / "model.safetensors").read_bytes() == whole


def test_a_mount_point_is_an_output(quantize, llama, tmp_path):
    (out := tmp_path / "out").mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", out]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting needs root on Linux")
    try:
        (out / ".DS_Store").write_text("")
        quantize(llama, *QUICK)
        quantize(llama, *QUICK, "--bits", 3, "--overwrite")
        assert '"bits": 3' in (out / "config.json").read_text()
        assert [file.name for file in out.glob(".*")] == [".DS_Store"]
    finally:
        subprocess.run(["umount", "-l", out], check=True)


@pytest.mark.parametrize("flag", ["--mlx-path", "--model", "--data", "--adapter-path"])
@pytest.mark.parametrize("name", ["x" * 300, "x" * 250, "loop", "loop/inside"])
def test_impossible_paths_are_named(distq, llama, text_file, tmp_path, monkeypatch, flag, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "loop").symlink_to("loop")
    model = tmp_path / name if flag == "--model" else llama
    status, _, err = distq(*tiny.job(model, tmp_path / "out", text_file), flag, tmp_path / name)
    assert (status, "Traceback" in err) == (1, False), err


@pytest.mark.parametrize("sink", ["2>&1 | head -n 1", ">/dev/full 2>&1"])
def test_a_job_outlives_what_it_prints_to(llama, text_file, tmp_path, sink):
    if "full" in sink and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    job = map(
        str, [sys.executable, "-m", "distq", *tiny.job(llama, tmp_path / "o", text_file), *QUICK]
    )
    done = subprocess.run(["bash", "-c", f'set -o pipefail; "$@" {sink}', "bash", *job])
    assert done.returncode == 0 and (tmp_path / "o/config.json").exists()
