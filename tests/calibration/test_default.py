import gc
import json
from collections import Counter

import mlx.core as mx
import pytest

from distq.backend import device
from distq.calibration import corpus, hub, wikitext
from distq.calibration.corpus import Reader
from distq.events import Notice
from distq.generate.openings import Openings
from distq.settings.data import DataSettings, Source
from distq.sources.locating import locate
from tests import tiny

KINDS = {"prose", "chat", "code", "tools", "reasoning", "languages"}


@pytest.fixture
def chat(make_model):
    return make_model(chat=True, hidden_size=256, intermediate_size=1024)


def drawn(source, data=None, count=16):
    events = []
    reader = Reader(locate(str(source)), False, events.append)
    found = reader.for_calibration(DataSettings(data=data), count, 64, 1)
    return found, reader.tokenizer, " ".join(e.text for e in events if isinstance(e, Notice))


def test_offline_a_chat_model_writes_every_kind_through_its_template(chat, monkeypatch):
    monkeypatch.setattr(hub, "obstacle", lambda *_: "offline")
    found, tokenizer, notices = drawn(chat)
    assert set(found.kinds) == KINDS and "writes its own text" in notices
    for kind, window in zip(found.kinds, found.windows, strict=True):
        is_turn = tokenizer.decode(window.tolist()).startswith("<s>[user]")
        assert (
            window[0] == 0 and window[1] != 0 and (kind == "code" or is_turn == (kind != "prose"))
        )


def test_offline_a_base_model_writes_code_too(llama, monkeypatch):
    monkeypatch.setattr(hub, "obstacle", lambda *_: "offline")
    found, tokenizer, _ = drawn(llama)
    assert Counter(found.kinds) == {"prose": 12, "code": 4}
    files = Openings(tokenizer, 0)._topics["asks"]["files"]
    for kind, window in zip(found.kinds, found.windows, strict=True):
        text = tokenizer.decode(window[1:].tolist())
        assert any(text.startswith(file[:8]) for file in files) == (kind == "code")


@pytest.fixture
def online(monkeypatch, tmp_path):
    """All of the mix's sets can be read, but for that of languages."""
    turns = [
        {"role": "user", "content": "ask"},
        {"role": "assistant", "content": tiny.prose(60, 1)},
    ]
    (tmp_path / "train.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 20)
    there, gone = Source(f"hf:{tmp_path}", 3), Source("hf:lab/gone", 2)
    monkeypatch.setattr(
        corpus,
        "MIX",
        corpus.MIX | dict.fromkeys(("chat", "code", "reasoning"), there) | {"languages": gone},
    )
    monkeypatch.setattr(
        hub, "obstacle", lambda name, *_: "no such set" if name == "lab/gone" else None
    )
    monkeypatch.setattr(wikitext, "read_split", lambda _: tiny.prose(2000, 2))


def test_online_a_base_model_gets_the_kinds_that_need_no_template(llama, online):
    found, tokenizer, notices = drawn(llama, count=13)
    assert Counter(found.kinds) == {"prose": 5, "code": 3, "reasoning": 3, "languages": 2}
    assert "user: ask" in tokenizer.decode(found.windows[found.kinds.index("code")].tolist())
    assert "writes the languages text itself" in notices


def test_online_the_sets_are_streamed_and_one_that_fails_is_written(chat, online, monkeypatch):
    found, tokenizer, notices = drawn(chat)
    assert set(found.kinds) == KINDS and "writes the languages text itself" in notices
    assert "[user]ask" in tokenizer.decode(found.windows[found.kinds.index("chat")].tolist())

    monkeypatch.setattr(device, "room", lambda: 0)
    found, _, notices = drawn(chat)
    assert len(found.kinds) == 16 and "prose stands in for: languages, tools" in notices


def test_a_rounded_copy_writes_where_the_source_does_not_fit(chat, monkeypatch):
    stored = (chat / "model.safetensors").stat().st_size
    monkeypatch.setattr(device, "room", lambda: stored)
    gc.collect()
    before = mx.get_active_memory()
    found, _, notices = drawn(chat, "self", 2)
    assert mx.get_active_memory() - before < stored / 20  # or the job would lack that memory
    assert "-bit copy" in notices and len(set(found.windows[:, -8:].ravel())) > 4


def test_held_out_figures_are_given_for_each_kind(quantize, llama, text_file, tmp_path):
    (other := tmp_path / "other.txt").write_text(tiny.prose(2000, 3))
    out, report = quantize(llama, "--data", other, "--preset", "nearest")
    by_text = report["quality"]["kl_by_text"]
    assert by_text.keys() == {"other.txt", "text.txt"}
    assert sum(by_text.values()) / 2 == pytest.approx(report["quality"]["kl"], rel=1e-4)
    card = (out / "README.md").read_text()
    assert "on `other.txt`" in card and "too few to tell" in card and ", 4-bit, for MLX" in card
