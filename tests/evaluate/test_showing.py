"""What a job shows of its result: the baseline, the replies, and files of other quantizers."""

import importlib.util
import json
import os
import re
import shlex

import numpy as np
import pytest
from mlx_lm import convert

import distq as api
from distq.calibration.corpus import Reader
from distq.calibration.turns import Turns
from distq.evaluate.quality import summarize, verdict_for, worst_verdict
from distq.evaluate.replies import Replies
from distq.evaluate.scores import _TOKEN, Scores
from distq.events import ignore
from distq.run.preparation import read_corpus
from distq.settings import QuantizeSettings, VerifySettings
from distq.sources.locating import locate
from distq.sources.tokenizer import load_tokenizer
from distq.training.text import Text
from tests import ranks, stock, tiny
from tests.shapes import SHAPES


def held_out(source, text):
    asked = QuantizeSettings(model="m", data=str(text), num_samples=13, sequence_length=48)
    return read_corpus(asked, locate(str(source)), ignore).windows[13:, :-1]


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_the_baseline_is_what_mlx_lm_convert_writes(
    distq, make_model, text_file, tmp_path, model_type
):
    source, plain, out = make_model(model_type), tmp_path / "plain", tmp_path / "my out"
    convert(str(source), str(plain), quantize=True, q_bits=3)
    status, said, err = distq(*tiny.job(source, out, text_file), "--bits", 3)
    found = json.loads((out / "distq.json").read_text())["report"]["baseline"]
    index = json.loads((plain / "model.safetensors.index.json").read_text())
    assert (status, found["size_bytes"]) == (0, index["metadata"]["total_size"]), err
    kl = stock.kl(source, plain, held_out(source, text_file))
    assert found["kl"] == pytest.approx(kl, rel=1e-3)
    assert (
        f"KL {kl:.4f} at 3 bits" in said and f"mlx_lm.chat --model {shlex.quote(str(out))}" in said
    )
    assert f"| {kl:.4f} |" in (out / "README.md").read_text().partition("--q-bits 3`")[2]


def test_ranks_by_blocks_find_the_baselines_of_several_sizes(
    quantize, make_model, text_file, tmp_path
):
    source, flags = make_model(num_hidden_layers=3), ["--bits", "2,4", "--parallel", "blocks"]
    done = ranks.distq(2, *tiny.job(source, tmp_path / "both", text_file), *flags)
    assert done.returncode == 0, done.stderr
    table = done.stdout[done.stdout.index("Mean KL") :].splitlines()
    assert max(len(line) for line in table if "%" in line) <= 80
    (folder,) = (tmp_path / "both").glob("*-2bit")
    theirs = json.loads((folder / "distq.json").read_text())["report"]["baseline"]
    alone = quantize(source, "--bits", 2)[1]["baseline"]
    assert (theirs["bits"], theirs["kl"]) == (2, pytest.approx(alone["kl"], rel=1e-4))
    assert (folder / "sizes.svg").read_text().count("<polyline") == 2


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}",
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}",
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    ],
)
def test_replies_are_found_by_the_template(make_model, template):
    tokenizer = load_tokenizer(locate(str(make_model(chat=True))), False)
    tokenizer._tokenizer.chat_template = template
    texts = {"user": "kalo dame", "assistant": "sune ribo"}
    chat = [{"role": role, "content": text} for role, text in texts.items()] * 2
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False))
    found = [tokenizer.decode(tokens[own].tolist()) for own in Turns.of(tokenizer).replies(tokens)]
    assert [reply.strip() for reply in found] == ["sune ribo</s>"] * 2


def test_only_replies_are_scored_and_lost_right_ones_decide_the_verdict():
    window = np.zeros(200, _TOKEN)
    window["token"] = window["choice"] = window["source_choice"] = [5, 6, 7, 8, 1] * 40
    window["kl"] = [9, 9, 9, 0.01, 0.01] * 40
    turns = Turns([7], [1])
    found = summarize(Scores([window], True), (), turns)
    assert (found.kl, found.verdict) == (pytest.approx(0.01), "excellent")
    window["choice"][3:20:5] = 9
    found = summarize(Scores([window], True), (), turns)
    assert (found.replies, found.verdict) == (Replies(40, 36, 40, 36), "degraded")
    assert worst_verdict([0.01, 0.3], None) == verdict_for(0.3)


def test_a_few_chats_are_topped_up_and_judge_alone_and_stay_private(distq, make_model, tmp_path):
    chats, out, page = tmp_path / "chats.jsonl", tmp_path / "out", tmp_path / "page.html"
    records = [
        {
            "messages": [
                {"role": "user", "content": f"n{n}"},
                {"role": "assistant", "content": "zqz"},
            ]
        }
        for n in range(14)
    ]
    chats.write_text("\n".join(map(json.dumps, records)))
    job = tiny.job(make_model(chat=True), out, chats)
    status, said, err = distq(*job, "--bits", 2, "--json", "--report", page)
    made = json.loads(said)
    assert status == 0 and "and the default text the other" in err, err
    assert (made["calibration"]["name"], made["calibration"]["windows"]) == (
        "chats.jsonl + self",
        13,
    )
    assert made["held_out"]["name"] == "chats.jsonl"
    replies = made["quality"]["replies"]
    assert replies["same"] < replies["count"] and made["quality"]["scored_tokens"] < 24
    assert "[user]n" in page.read_text()
    assert not any(b"[user]n" in content for content in tiny.contents(out).values())


@pytest.mark.parametrize("count", [40, 400])
def test_held_out_chats_are_whole_and_each_stands_alone(make_model, tmp_path, count):
    source, file = make_model(chat=True), tmp_path / "chats.jsonl"
    tokenizer = load_tokenizer(locate(str(source)), False)
    chats = [
        [{"role": "user", "content": f"n{n}"}, {"role": "assistant", "content": "zqz"}]
        for n in range(count)
    ]
    file.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    whole = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    asked = {"model": "m", "data": str(file), "num_samples": 24, "sequence_length": 96}
    held = read_corpus(QuantizeSettings(**asked), locate(str(source)), ignore).windows[24:]
    asked = VerifySettings(checkpoint="c", data=str(file), num_samples=64, sequence_length=96)
    reader = Reader(locate(str(source)), False, (said := []).append)
    scored = reader.for_verify(asked, "").windows
    counted = int(re.search(r": ([\d,]+) tokens", said[-1].text)[1].replace(",", ""))
    opened = (scored[:, 0] == tokenizer.bos_token_id).sum()  # each window has a BOS of its own
    assert 0 <= (scored >= 0).sum() - counted <= opened
    assert len(scored) >= min(count - 4, 64)  # none is lost at a window's end, but in the last
    judges = Text(reader, asked, 96, 0, "", ignore).held_out().windows
    for windows in held, scored, judges:
        texts = [tokenizer.decode(window[window >= 0].tolist()) for window in windows]
        assert len(texts) > 3
        assert all(text.count("[user]") == 1 for text in texts), texts
        assert all(any(text.rpartition("zq")[0] in one for one in whole) for text in texts), texts


def test_chats_that_stand_alone_judge_verify_and_improve(distq, make_model, tmp_path):
    source, file, out = make_model(chat=True), tmp_path / "chats.jsonl", tmp_path / "out"
    turns = [
        [
            {"role": "user", "content": f"n{n}"},
            {"role": "assistant", "content": "zqz" * (n % 3 + 1)},
        ]
        for n in range(400)
    ]
    file.write_text("\n".join(json.dumps({"messages": chat}) for chat in turns))
    job = [*tiny.job(source, out, file), "--preset", "best", "--distill-steps", 4, "--bits", 2]
    job += ["--anneal-steps", 1, "--tesseraq-steps", 1]
    done = ranks.distq(2, *job, "--sequence-length", 96, "--json")
    assert done.returncode == 0, done.stderr
    made = json.loads(done.stdout)
    assert 2 < made["quality"]["replies"]["count"] <= made["held_out"]["windows"]
    flags = ["--data", file, "--num-samples", 2, "--sequence-length", 96, "--json"]
    found = json.loads(distq("verify", out, *flags, "--report", tmp_path / "page.html")[1])
    assert 2 < found["quality"]["replies"]["count"] <= found["text"]["windows"]


def test_a_gguf_file_that_cannot_be_run_is_refused_with_a_remedy(
    distq, llama, tmp_path, monkeypatch
):
    file, find = tmp_path / "model.gguf", importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "llama_cpp" else find(n)
    )
    assert "Pass --source" in distq("verify", file)[2]
    assert "does not exist" in distq("verify", file, "--source", llama)[2]
    file.touch()
    status, _, err = distq("verify", file, "--source", llama)
    assert (status, "pip install llama-cpp-python" in err) == (1, True)


@pytest.mark.slow
def test_an_unquantized_gguf_scores_as_its_source(distq, real_model, text_file, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.peers import llama_cpp

    llama_cpp.write_source(file := tmp_path / "source.gguf", locate(real_model))
    flags = ["--source", real_model, "--data", text_file, "--num-samples", 2, "--json"]
    assert json.loads(distq("verify", file, *flags)[1])["quality"]["kl"] < 0.002


def test_the_api_plans_for_other_macs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-8B"][1]))
    assert api.dry_run(model=tmp_path, plan_for="m4-max:128GB").assumed
    with pytest.raises(api.UsageError, match="not here"):
        api.quantize(model=tmp_path, plan_for="m4-max:128GB")


def test_the_help_opens_with_examples_and_the_usual_flags(distq, monkeypatch):
    monkeypatch.setitem(os.environ, "COLUMNS", "80")
    lines = distq("quantize", "--help")[1].splitlines()
    opening = lines[: lines.index("job:")]
    assert sum(line.startswith("  distq quantize") for line in opening) == 3
    assert sum(line.startswith("  --") for line in opening) == 10
    assert max(map(len, lines)) <= 80
