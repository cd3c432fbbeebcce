import codecs

import numpy as np
import pytest

from distq.calibration import files, overlap, windows
from distq.errors import DistqError
from tests.calibration.conftest import Listening

NUMBERS = " ".join(map(str, range(1, 20_001)))


def numbers(text):
    return [int(word) for word in text.split()]


def test_windows_come_from_the_whole_text_and_never_overlap():
    drawn = windows.draw([NUMBERS], numbers, None, 50, 16, seed=1)
    assert drawn.shape == (50, 16)
    assert (np.diff(drawn) == 1).all()
    assert len(np.unique(drawn)) == drawn.size
    assert drawn.min() < 4000 and drawn.max() > 16_000


def test_windows_depend_on_the_seed_but_not_on_how_the_text_arrives():
    pieces = [NUMBERS[start : start + 777] for start in range(0, len(NUMBERS), 777)]
    whole = windows.draw([NUMBERS], numbers, None, 9, 16, seed=1)
    assert np.array_equal(whole, windows.draw(pieces, numbers, None, 9, 16, seed=1))
    assert not np.array_equal(whole, windows.draw(pieces, numbers, None, 9, 16, seed=2))


def test_one_long_line_is_used_to_its_last_token_with_no_padding():
    drawn = windows.draw([NUMBERS], numbers, None, 200, 100, seed=1)
    assert sorted(drawn.ravel()) == list(range(1, 20_001))
    with pytest.raises(windows.TooLittleText, match="20000"):
        windows.draw([NUMBERS], numbers, None, 201, 100, seed=1)


@pytest.mark.parametrize("data", ["file", "self"])
def test_a_bos_with_id_zero_opens_each_window_within_its_length(make_model, text_file, data):
    source = str(text_file) if data == "file" else "self"
    with_bos = Listening(make_model()).for_calibration(source, 5, 20, seed=0).windows
    without = Listening(make_model(bos=False)).for_calibration(source, 5, 20, seed=0).windows
    assert with_bos.shape == without.shape == (5, 20)
    assert (with_bos[:, 0] == 0).all() and (with_bos[:, 1] != 0).all()
    assert (without[:, 0] != 0).all()


def test_self_text_is_seeded_opens_user_turns_and_differs_for_scoring(make_model):
    text = Listening(make_model(chat=True))
    drawn = text.for_calibration("self", 4, 24, seed=0).windows
    assert np.array_equal(drawn, text.for_calibration("self", 4, 24, seed=0).windows)
    assert text.tokenizer.decode(drawn[1].tolist()).startswith("<s>[user]")
    assert not np.array_equal(drawn[:, -8:], text.for_scoring("self", 4, 23, 0, "").windows[:, -8:])


@pytest.mark.parametrize("length", [24, 64, 200])
def test_marks_cover_every_calibration_token_and_little_else(length):
    drawn = windows.draw([NUMBERS], numbers, 0, 10, length, seed=length)
    tokens = np.arange(1, 20_001)
    seen = overlap.Marks(overlap.mark(drawn)).seen(tokens)
    assert seen[np.isin(tokens, drawn)].all()
    assert seen.sum() < 10 * (length + 200)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, monkeypatch, mark, encoding, ending):
    monkeypatch.setattr(files, "_LONGEST_PIECE", 7)  # so that chunks split characters and endings
    text = "café 日本語 🙂\n\nsecond line\n" * 3
    (tmp_path / "t.txt").write_bytes(mark + text.replace("\n", ending).encode(encoding))
    assert "".join(files.read_text(tmp_path / "t.txt")) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"one\ntwo\ncaf\xe9 x", "line 3: byte 0xe9"), ("a\nb".encode("utf-16-le"), "line 1: a NUL")],
)
def test_undecodable_files_name_the_line(tmp_path, content, message):
    (tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(DistqError, match=message):
        list(files.read_text(tmp_path / "t.txt"))
