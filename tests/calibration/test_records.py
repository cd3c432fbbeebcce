"""From records to windows: shapes, templates, packing and sampling."""

import json
import re
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from distq.calibration import drawing, records, sampling
from distq.errors import DistqError
from distq.settings.data import DataSettings

TURNS = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "tell"}]
CALL = {"type": "function", "function": {"name": "look", "arguments": '{"city": "Oslo"}'}}
WITH_TOOLS = {
    "messages": [
        TURNS[0],
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "rain"},
    ],
    "tools": [{"type": "function", "function": {"name": "look"}}],
}


def numbered(count, form="#{}#"):
    return [{"text": form.format(n)} for n in range(count)]


def numbers_in(texts):
    return [int(n) for text in texts for n in re.findall(r"#(\d+)#", text)]


@pytest.fixture
def with_template(make_model, listening, tmp_path):
    def make(template, **changes):
        folder = shutil.copytree(make_model(**changes), tmp_path / "model")
        (folder / "chat_template.jinja").write_text(template)
        return listening(folder)

    return make


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS, "prompt": "ask", "text": "other"},
        {"Conversations": [{"From": "human", "Value": "ask"}, {"from": "gpt", "value": "tell"}]},
        {"prompt": "ask", "completion": "tell", "messages": None},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"messages": json.dumps(TURNS)},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "ask"}]}, TURNS[1]]},
    ],
)
def test_each_shape_of_chat_goes_through_the_template_with_one_bos(reader, jsonl, record):
    corpus = reader.for_calibration(jsonl("a.jsonl", [record] * 40), 4, 64, 0)
    for text in reader.texts(corpus):
        assert text.startswith("<s>[user]ask</s>[assistant]tell</s>[user]ask")
        assert text.count("<s>") == 1


def test_a_bos_that_only_the_template_adds_opens_each_window_once(listening, make_model, jsonl):
    reader = listening(make_model(chat=True, bos=False))
    corpus = reader.for_calibration(jsonl("a.jsonl", [{"messages": TURNS}] * 40), 4, 64, 0)
    assert (corpus.windows[:, 0] == 0).all() and (corpus.windows[:, 1:] != 0).all()


def test_a_bos_that_opens_every_turn_stays(with_template, jsonl):
    reader = with_template("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}", bos=False)
    corpus = reader.for_calibration(jsonl("a.jsonl", [{"messages": TURNS}] * 40), 1, 64, 0)
    assert reader.texts(corpus)[0].startswith("<s>ask</s><s>tell</s><s>ask</s>")


@pytest.mark.parametrize("parquet", [False, True])
def test_tool_calls_reach_the_template_as_objects(with_template, jsonl, tmp_path, parquet):
    reader = with_template(
        "<s>{{ tools[0].function.name }}:{% for m in messages %}{% if 'tool_calls' in m %}"
        "({{ m.tool_calls[0].function.arguments.city }}){% endif %}{{ m.content }}{% endfor %}</s>"
    )
    data = jsonl("a.jsonl", [WITH_TOOLS] * 20)
    if parquet:
        data = str(tmp_path / "a.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([WITH_TOOLS] * 20), data)
    (text,) = reader.texts(reader.for_calibration(data, 1, 64, 0))
    assert text.startswith("<s>look:ask(Oslo)rain</s>")


def test_tool_calls_that_the_template_would_lose_are_kept_as_json(reader, jsonl):
    (text,) = reader.texts(reader.for_calibration(jsonl("a.jsonl", [WITH_TOOLS] * 9), 1, 120, 0))
    assert '[assistant]{"name": "look", "arguments": {"city": "Oslo"}}</s>' in text
    assert reader.said.count("leaves tool calls out") == 1


def test_without_a_template_chats_are_plain_text_with_a_notice(listening, llama, jsonl):
    reader = listening(llama)
    (text,) = reader.texts(
        reader.for_calibration(jsonl("a.jsonl", [{"messages": TURNS}] * 9), 1, 64, 0)
    )
    assert text.startswith("<s>user: ask\n\nassistant: tell</s>")
    assert "no chat template" in reader.said


def test_records_that_give_no_text_are_counted(with_template, jsonl):
    reader = with_template(
        "{% if messages[0].role != 'user' %}{{ raise_exception('user first') }}{% endif %}ok"
    )
    picture = {"role": "user", "content": [{"type": "image"}]}
    odd = [{"text": " "}, {"text": None}, {"messages": TURNS[1:]}, {"messages": [picture]}]
    reader.for_calibration(jsonl("a.jsonl", [*numbered(50), *odd]), 2, 32, 0)
    assert re.search(r"2 of the 54 records examined as empty.*line 51", reader.said)
    assert re.search(r"1 of the 54 .*chat template \(user first\).*line 53", reader.said)
    assert re.search(r"1 of the 54 .*not text.*line 54", reader.said)


def test_half_a_character_names_its_line(reader, jsonl):
    with pytest.raises(DistqError, match=r"line 2: .*half of a character"):
        reader.for_calibration(jsonl("a.jsonl", [{"text": "a"}, {"text": "\ud83d"}]), 1, 2, 0)


def test_short_records_are_packed_and_long_ones_split_with_no_token_lost(reader, jsonl):
    texts = [*(f"#{n}#" for n in range(30)), " ".join(f"#{n}#" for n in range(30, 400))]
    data = jsonl("a.jsonl", [{"text": text} for text in texts])
    with pytest.raises(DistqError, match=r"Too little text: a\.jsonl") as refusal:
        reader.for_calibration(data, 500, 17, 0)
    total = int(re.search(r"has ([\d,]+) tokens", str(refusal.value))[1].replace(",", ""))
    windows = reader.for_calibration(data, total // 16, 17, 0).windows
    wanted = np.concatenate([reader.tokenizer.encode(t, add_special_tokens=False) for t in texts])
    missing = np.bincount(wanted, minlength=384) - np.bincount(windows.ravel(), minlength=384)
    assert missing[2:].min() == 0 and missing[2:].sum() <= total % 16
    assert f"{windows.size:,} tokens, from 31 of 31 records" in reader.said


def test_a_large_file_is_sampled_evenly_and_mostly_not_parsed(reader, jsonl, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_ROOM", 0)
    monkeypatch.setattr(sampling, "_CHECKED_CHARACTERS", 0)
    parsed, parse = [], records.parse_json
    monkeypatch.setattr(records, "parse_json", lambda *a: parsed.append(1) or parse(*a))
    data = jsonl("a.jsonl", numbered(20_000, "#{}#" + " ." * 10))
    drawn = numbers_in(reader.texts(reader.for_calibration(data, 40, 32, 0)))
    assert len(set(drawn)) == len(drawn) >= 40
    assert np.histogram(drawn, 4, (0, 20_000))[0].min() >= 4
    assert len(parsed) < 3000
    assert drawn != numbers_in(reader.texts(reader.for_calibration(data, 40, 32, 1)))


def test_a_long_record_weighs_as_much_as_its_text(reader, jsonl):
    data = jsonl("a.jsonl", [*[{"text": "a " * 100}] * 500, {"text": "z " * 50_000}])
    text = "".join(reader.texts(reader.for_calibration(data, 400, 32, 0)))
    assert 0.3 < text.count("z") / (text.count("a") + text.count("z")) < 0.7


def test_the_same_records_give_the_same_tokens_in_any_format(reader, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_ROOM", 0)
    monkeypatch.setattr(sampling, "_CHECKED_CHARACTERS", 0)
    rows = [{"body": f"#{n}# " + "é日 " * (n % 90)} for n in range(500)]
    table = "Export\r\n\r\nID;Body\r\n" + "".join(f"1;{row['body']}\r\n" for row in rows)
    (tmp_path / "a.csv").write_text(table, "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    jsonl("a.jsonl", rows)
    found = {
        reader.for_calibration(DataSettings(data=str(path), text_field="body"), 8, 16, 0)
        .identity()
        .sha256
        for path in (tmp_path / "a.jsonl", tmp_path / "a.csv", tmp_path / "a.parquet")
    }
    assert len(found) == 1


def test_scoring_leaves_out_calibration_records_and_not_their_common_words(reader, jsonl):
    system = {"role": "system", "content": "the same long opening in every chat"}
    chats = [{"messages": [system, {"role": "user", "content": f"#{n}#"}]} for n in range(60)]
    data = jsonl("a.jsonl", chats)
    calibration = reader.for_calibration(data, 10, 128, 0)
    seen = set(numbers_in(reader.texts(calibration)))
    scored = set(numbers_in(reader.texts(reader.for_scoring(data, 99, 64, 0, calibration.marks()))))
    assert len(seen) >= 15 and len(scored) >= 20 and not seen & scored


def test_a_text_too_large_to_tokenize_is_sampled_for_scoring(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_MOST_TOKENIZED_WHOLE", 1000)
    (path := tmp_path / "a.txt").write_text(" ".join(f"#{n}#" for n in range(3000)))
    calibration = reader.for_calibration(str(path), 20, 64, 0)
    corpus = reader.for_scoring(str(path), 150, 64, 0, calibration.marks())
    scored = set(numbers_in(reader.texts(corpus)))
    assert corpus.windows.shape == (150, 65) and min(scored) < 500 and max(scored) > 2500
    assert not scored & set(numbers_in(reader.texts(calibration)))
