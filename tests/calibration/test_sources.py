"""What `--data` names, how sources mix, and the commands on them."""

import hashlib
import json
import shutil
import zipfile

import pytest

from distq.calibration.locating import data_identity
from distq.errors import DistqError, UsageError
from distq.settings import QuantizeSettings
from distq.settings.data import DataSettings, Source
from tests import tiny


def letters(letter, count=200, field="text"):
    return [{field: f"{letter} " * 20}] * count


def test_options_follow_the_name_which_may_hold_commas():
    settings = DataSettings(data=("a,b=c.txt", "o/d, Config=de,split=test,weight=0.5"))
    assert settings.sources == [Source("a,b=c.txt"), Source("o/d", 0.5, config="de", split="test")]
    assert QuantizeSettings(model="m", data=("a",)) == QuantizeSettings(model="m", data="a")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("", "is empty"),
        ("a,weight=0", "above 0"),
        ("a,weight=nan", "above 0"),
        ("a,weight=much", "above 0"),
        ("a,split=", "with a value"),
        ("a,format=xml", "one of text, jsonl"),
        ("self,split=test", "no option but weight"),
        (("a", "a"), "twice"),
    ],
)
def test_bad_options_are_wrong_usage(data, said):
    with pytest.raises(UsageError, match=said):
        DataSettings(data=data)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("absent/notes.jsonl", "no file absent/notes.jsonl"),
        ("empty/notes", "no file empty/notes"),
        ("a.jsonl,wieght=2", "options are weight"),
        ("a.jsonl,split=train", "only for hub datasets"),
        ("*.csv", "matches no file"),
        ("empty", "holds no file"),
        ("a.zip", "zip archive"),
        ("a.txt", "line 2 has a NUL"),
    ],
)
def test_names_that_give_nothing_say_why(reader, jsonl, tmp_path, monkeypatch, data, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.txt").write_text("one\ntwo\0")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(jsonl("a.jsonl", letters("a")))
    with pytest.raises(DistqError, match=said):
        reader.for_calibration(data, 2, 16, 0)


def test_sources_mix_by_weight_in_the_held_out_windows_too(reader, jsonl):
    first, second = jsonl("a.jsonl", letters("x")), jsonl("b.jsonl", letters("z", field="code"))
    data = DataSettings(data=(f"{first},weight=3", f"{second},field=code", f"{first},weight=1e-3"))
    corpus = reader.for_calibration(data, 32, 16, 0)
    from_first = ["x" in text for text in reader.texts(corpus)]
    assert (sum(from_first), sum(from_first[-4:]), corpus.name) == (24, 3, "a.jsonl + b.jsonl")
    assert "a.jsonl: 384 tokens (75%)" in reader.said and "b.jsonl: 128 tokens (25%)" in reader.said
    assert "gets none of the 32 windows" in reader.said


def test_a_folder_or_a_glob_is_read_whole_less_hidden_and_binary_files(reader, jsonl, tmp_path):
    jsonl("d/deep/a.jsonl", letters("x", 20))
    jsonl("d/.git/b.jsonl", letters("q"))
    (tmp_path / "d/main.py").write_text("z " * 400)
    (tmp_path / "d/logo.png").write_bytes(b"\x89PNG\0")
    for data, wanted in (("d", "xz"), ("d/*", "xz"), ("d/**/*.jsonl", "x")):
        text = "".join(reader.texts(reader.for_calibration(f"{tmp_path}/{data}", 24, 32, 0)))
        assert set(text) & set("xzq") == set(wanted)
    assert "not text: 1, the first being" in reader.said


def test_records_under_the_name_of_a_text_file_are_remarked_on(reader, jsonl):
    data = jsonl("a.txt", letters("x"))
    assert "text" in "".join(reader.texts(reader.for_calibration(data, 9, 64, 0)))
    assert "add ,format=jsonl" in reader.said
    as_records = reader.for_calibration(f"{data},format=jsonl", 9, 64, 0)
    assert "text" not in "".join(reader.texts(as_records))


def test_the_fingerprint_follows_contents_and_options_but_not_paths(jsonl, text_file, tmp_path):
    def identity(*data):
        return data_identity(DataSettings(data=tuple(map(str, data))))

    digest = hashlib.sha256(text_file.read_bytes()).hexdigest()
    assert (identity(text_file), identity("self")) == (f"sha256 {digest[:16]}", "self")
    jsonl("d/a.jsonl", letters("a"))
    jsonl("d/b.jsonl", letters("b"))
    moved = shutil.copytree(tmp_path / "d", tmp_path / "e")
    before = identity(tmp_path / "d", "self")
    assert before == identity(moved, "self") != identity(moved, "self,weight=2")
    jsonl("e/b.jsonl", letters("c"))
    assert before != identity(moved, "self")


def test_quantize_and_verify_on_a_mix_show_markup_as_text(distq, make_model, jsonl, tmp_path):
    chats = [{"prompt": f"ask {n}", "completion": tiny.prose(20, n)} for n in range(40)]
    name = "[red]<b>\x1b[2J.jsonl"
    data = ["--data", jsonl(name, chats), "--data", "self,weight=0.5", "--sequence-length", 24]
    job = ["-m", make_model(chat=True), "--mlx-path", tmp_path / "out", "--preset", "nearest"]
    for command, key in (
        (["quantize", *job, "--num-samples", 24], "held_out"),
        (["verify", tmp_path / "out", "--num-samples", 3], "text"),
    ):
        status, out, err = distq(*command, *data, "--json")
        assert status == 0, err
        assert json.loads(out)[key]["name"] == f"{name} + self"
        assert "[red]<b>\\x1b[2J.jsonl: " in err and "tokens (67%)" in err and "\x1b" not in err


def test_markup_in_a_field_name_is_text_in_the_error(distq, llama, jsonl, tmp_path):
    data = jsonl("a.jsonl", [{"[bold]\x1b[2J\x9b": "a"}])
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", data))
    assert status == 1 and "[bold]" in err and not set(err) & set("\x1b\x9b")


@pytest.mark.parametrize("data", ["d", "d/out/*.jsonl"])
def test_the_output_may_not_overlap_any_source(distq, llama, text_file, jsonl, tmp_path, data):
    jsonl("d/out/a.jsonl", letters("a"))
    job = tiny.job(llama, tmp_path / "d/out", text_file)
    status, _, err = distq(*job, "--data", tmp_path / data, "--overwrite")
    assert (status, "overlaps the data" in err) == (1, True)


def test_verify_leaves_out_the_chats_that_quantize_drew(distq, make_model, jsonl, tmp_path):
    data = jsonl("a.jsonl", [{"prompt": f"ask {n}", "completion": "tell"} for n in range(60)])
    job = tiny.job(make_model(chat=True), tmp_path / "out", data)
    assert distq(*job, "--preset", "nearest", "--range-search")[0] == 0
    status, _, err = distq("verify", tmp_path / "out", "--data", data, "--sequence-length", 48)
    assert (status, "in or by calibration text" in err) == (0, True)
