import json
import shutil

import pytest

from distq.checkpoint import places
from tests import tiny

FULL = ("--preset", "best", "--tesseraq-steps", 2, "--distill-steps", 8, "--target-bits", 3)
FULL += ("--anneal-steps", 2, "--awq")


@pytest.fixture
def interrupt(distq, llama, text_file, tmp_path):
    """Run the job until it has journaled an entry of some name."""

    def run(last, *flags):
        with tiny.interrupted_after(last):
            status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
        assert (status, "the same command carries on" in err) == (130, True)
        assert not (tmp_path / "out").exists()
        return places.work_folder(tmp_path / "out")

    return run


@pytest.mark.bytewise
def test_each_step_resumes_to_the_same_bytes(
    quantize, interrupt, llama, distq, text_file, tmp_path
):
    whole, _ = quantize(llama, *FULL, name="whole")
    for last in ("survey-1", "plan", "embeddings", "block-0", "head"):
        folder = interrupt(last, *FULL)
    job, said = [*tiny.job(llama, tmp_path / "out", text_file), *FULL], ""
    for last in ("training-part-1-1", "training-course", "training-course"):
        with tiny.interrupted_after(last):
            status, _, err = distq(*job)
        assert status == 130
        said += err
    status, _, err = distq(*job)
    assert status == 0
    assert said.count("from the journal") == 2 and "and 384 tokens" in err
    assert not places.training_folder(tmp_path / "out").exists()
    assert tiny.contents(tmp_path / "out") == tiny.contents(whole)
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:-2000] + bytes(2000),
    ],
    ids=["empty", "truncated", "zeroed", "zeroed tail"],
)
@pytest.mark.bytewise
def test_a_damaged_entry_is_redone_alone(
    quantize, interrupt, llama, distq, text_file, tmp_path, damage
):
    whole, _ = quantize(llama, name="whole")
    folder = interrupt("block-1")
    for file in (folder / "block-0.safetensors", folder / "journal.json"):
        file.write_bytes(damage(file.read_bytes()))
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert status == 0
    assert "block-0 is damaged" in err and "Block  1  from the journal" in err
    assert tiny.contents(tmp_path / "out") == tiny.contents(whole)


def test_another_job_is_refused_with_what_differs(
    interrupt, distq, make_model, llama, text_file, tmp_path
):
    folder = interrupt("block-0")
    before = tiny.contents(folder)
    (tmp_path / "other.txt").write_text(text_file.read_text() + "more")
    job = tiny.job(llama, tmp_path / "out", text_file)
    for flags, said in (
        (["--bits", 3], "--bits was 4, and is now 3"),
        (["--no-correction"], "--correction was True"),
        (["--data", tmp_path / "other.txt"], "--data was sha256"),
    ):
        status, _, err = distq(*job, *flags)
        assert (status, said in err, "--restart" in err) == (1, True, True)
    status, _, err = distq(*tiny.job(make_model(dtype="float16"), tmp_path / "out", text_file))
    assert (status, "--model was revision" in err) == (1, True)
    assert tiny.contents(folder) == before

    status, _, err = distq(*job, "--bits", 3, "--restart")
    assert (status, "from the journal" in err) == (0, False)


def test_entries_of_another_job_are_not_used_when_the_header_is_lost(
    interrupt, distq, llama, text_file, tmp_path
):
    (interrupt("block-0") / "journal.json").unlink()
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), "--bits", 3)
    assert (status, "from the journal" in err) == (0, False)


def test_moved_inputs_are_the_same_job(interrupt, distq, llama, text_file, tmp_path):
    interrupt("block-0")
    model, data = shutil.copytree(llama, tmp_path / "m"), shutil.copy(text_file, tmp_path / "d.txt")
    status, _, err = distq(*tiny.job(model, tmp_path / "out", data))
    assert (status, "from the journal" in err) == (0, True)


def test_a_journal_from_a_newer_release_is_left_alone(interrupt, distq, llama, text_file, tmp_path):
    (interrupt("block-0") / "journal.json").write_text('{"format_version": 99}')
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert (status, "newer distq" in err) == (1, True)


def test_a_finished_job_exits_at_once_unless_its_output_is_broken(
    quantize, distq, llama, text_file
):
    out, report = quantize(llama)
    written = (out / "model.safetensors").stat().st_mtime_ns
    _, again = quantize(llama)
    assert again | {"seconds": 0} == report | {"seconds": 0}
    assert (out / "model.safetensors").stat().st_mtime_ns == written
    assert not places.work_folder(out).exists()

    (out / "model.safetensors").write_bytes(b"")
    status, _, err = distq(*tiny.job(llama, out, text_file))
    assert (status, "--overwrite" in err) == (1, True)


def test_the_log_holds_each_run(interrupt, quantize, llama):
    interrupt("block-1")
    out, report = quantize(llama)
    lines = [json.loads(line) for line in places.log_file(out).read_text().splitlines()]
    events = [line["event"] for line in lines if line["event"] not in ("info", "progress")]
    assert events == ["start", "plan", "block", "error", "start", "plan", "usage", "end"]
    assert lines[0]["settings"]["num_samples"] == 13
    assert {"distq", "mlx", "mlx-lm"} <= lines[0]["ranks"][0]["versions"].keys()
    assert (
        next(x for x in lines if x["event"] == "block")["losses"] == report["blocks"][0]["losses"]
    )
    assert lines[-1]["quality"] == report["quality"]
