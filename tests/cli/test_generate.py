import io
import json
import re
import subprocess
import sys

import mlx_lm
import pytest
from mlx_lm.generate import setup_arg_parser

from tests import ranks, stock, tiny


@pytest.fixture
def chatty(make_model):
    return make_model(dtype="float32", chat=True)


@pytest.fixture
def answer(distq):
    def run(model, *flags):
        status, out, err = distq("generate", "-m", model, "--max-tokens", 8, "--json", *flags)
        assert status == 0, err
        return json.loads(out)

    return run


def test_greedy_text_is_that_of_stock_mlx_lm(distq, quantize, chatty):
    out, _ = quantize(chatty, "--preset", "nearest")
    flags = ("generate", "-m", out, "--prompt", r"ab\ncd", "--max-tokens", 12)
    tokenizer = mlx_lm.load(str(out))[1]
    prompt = tokenizer.encode("<s>[user]ab\ncd</s>[assistant]", add_special_tokens=False)
    expected = mlx_lm.generate(stock.float32_model(out), tokenizer, prompt, max_tokens=12)
    expected = expected.rstrip("\ufffd") + "\n"
    status, text, err = distq(*flags, "--draft-model", chatty)
    assert (status, text) == (0, expected)
    assert err.count("tokens per second") == 2 and "Peak memory" in err
    assert re.search(r"Draft tokens accepted: \d+ of \d+, \d+%", err)
    assert distq(*flags, "--verbose", "False") == (0, expected, "")


def test_the_flags_of_mlx_lm_are_spelled_alike(distq):
    ours = set(re.findall(r"--[a-z-]+", distq("generate", "--help")[1]))
    theirs = set(re.findall(r"--[a-z-]+", setup_arg_parser().format_usage()))
    assert theirs - ours <= {"--xtc-probability", "--xtc-threshold", "--quantize-activations"}


def test_sampling_follows_the_seed_and_a_dash_reads_standard_input(answer, llama, monkeypatch):
    def sample(prompt, seed):
        return answer(llama, "-p", prompt, "--temp", 1, "--seed", seed)["tokens"]

    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffdame"))
    assert sample("-", 1) == sample("dame", 1) != sample("dame", 2)


def test_each_chat_flag_gives_the_prompt_that_it_stands_for(answer, make_model, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", bos=False, chat=True)
    template = folder / "chat_template.jinja"
    template.write_text("{{ mood }}" + template.read_text())

    def same(text, *flags):
        plain = answer(folder, "-p", text, "--ignore-chat-template")
        return answer(folder, "-p", "da", *flags)["tokens"] == plain["tokens"]

    assert same("<s>[system]ke</s>[user]da</s>[assistant]", "--system-prompt", "ke")
    assert same("<s>[user]da</s>[assistant]me", "--prefill-response", "me")
    assert same("ko<s>[user]da</s>[assistant]", "--chat-template-config", '{"mood": "ko"}')
    template.unlink()
    chatml = "<|im_start|>user\nda<|im_end|>\n<|im_start|>assistant\n"
    assert same(chatml, "--use-default-chat-template")


def test_compare_marks_where_the_answers_part(distq, answer, chatty, tmp_path):
    mlx_lm.convert(str(chatty), str(tmp_path / "out"), quantize=True, q_bits=5)
    flags = ("-p", "dame", "--max-tokens", 24)
    ours, theirs = answer(tmp_path / "out", *flags), answer(chatty, *flags)
    pairs = zip(ours["tokens"], theirs["tokens"], strict=True)
    at = [a["id"] == b["id"] for a, b in pairs].index(False)
    both = answer(tmp_path / "out", *flags, "--compare", chatty)
    assert at > 0 and (both["parts_at"], both["source"]["text"]) == (at, theirs["text"])

    out = distq("generate", "-m", tmp_path / "out", *flags, "--compare", chatty)[1]
    shared = out.partition("\n")[2].partition("[>>]")[0]
    for found in (ours, theirs):
        assert f"{found['model']}\n{shared}[>>]{found['text'].removeprefix(shared)}\n" in out
    assert f"They part at token {at + 1}" in out
    assert "agree on all 24" in distq("generate", "-m", chatty, *flags, "--compare", chatty)[1]


def test_top_logprobs_are_listed_after_the_answer(distq, answer, llama):
    flags = ("-p", "dame", "--top-logprobs", 2, "--max-tokens", 1)
    first, second = answer(llama, *flags)["tokens"][0]["top"]
    line = distq("generate", "-m", llama, *flags)[1].splitlines()[-1]
    assert line.endswith(f"{first['logprob']:.3f}  {second['text']!r} {second['logprob']:.3f}")


def test_an_answer_ends_where_the_context_does(answer, llama):
    found = answer(llama, "-p", "x " * 60, "--max-tokens", -1)
    assert found["reason"] == "length" and found["prompt_tokens"] + len(found["tokens"]) == 128


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-p", ""], "prompt is empty"),
        (["-p", "x " * 200], "Shorten the prompt"),
        (["-p", "\udcff"], "not valid UTF-8"),
        (["--temp", -1], "--temp -1"),
        (["--temp", "nan"], "--temp nan"),
        (["--top-p", 1.5], "--top-p 1.5"),
        (["--top-k", 384], "--top-k 384"),
        (["--min-p", 2], "--min-p 2"),
        (["--min-tokens-to-keep", 0], "--min-tokens-to-keep 0"),
        (["--repetition-penalty", 0], "--repetition-penalty 0"),
        (["--top-logprobs", 11], "0 to 10"),
        (["--max-tokens", 0], "--max-tokens 0"),
        (["--stop", ""], "--stop is empty"),
        (["--extra-eos-token", "<none>"], "use --stop"),
        (["--system-prompt", "y"], "needs a chat template"),
        (["--prefill-response", "y"], "needs a chat template"),
        (["--chat-template-config", "[]"], "not a JSON object"),
        (["--json-schema", '{"type": 1}'], "--json-schema is invalid"),
        (["--json-schema", "{}", "--stop", "}"], "does not go with"),
        (["--prompt-cache-file", "absent.safetensors"], "no file absent"),
        (["--adapter-path", "absent"], "--adapter-path"),
        (["--verbose", "no"], "True or False"),
    ],
)
def test_bad_requests_are_refused_before_the_weights_load(distq, llama, monkeypatch, flags, said):
    monkeypatch.delattr("distq.generate.runtime.load_whole")
    status, out, err = distq("generate", "-m", llama, "-p", "x", *flags)
    assert status in (1, 2) and out == "" and said in err and "unexpected" not in err


def test_a_cache_that_cannot_do_as_asked_is_refused(distq, llama):
    asking = ("generate", "-m", llama, "-p", "x", "--max-tokens", 20)
    assert "32 wide" in distq(*asking, "--kv-bits", 4, "--quantized-kv-start", 0)[2]
    assert "no effect before" in distq(*asking, "--kv-bits", 4)[2]
    assert "cannot be taken back" in distq(*asking, "--max-kv-size", 16, "--draft-model", llama)[2]
    assert "--prompt is required" in distq("generate", "-m", llama)[2]


def test_a_locale_without_the_characters_does_not_end_the_answer(distq, llama, monkeypatch):
    screen = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(screen, "ascii"))
    assert distq("generate", "-m", llama, "-p", "dame", "--temp", 5, "--max-tokens", 20)[0] == 0
    assert b"\\ufffd" in screen.getvalue()


def test_help_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "distq", "generate", "--help"]
    imports = subprocess.run(
        line, capture_output=True, text=True, cwd=ranks.ROOT, check=True
    ).stderr
    assert "distq.cli" in imports and not re.search(r"\| +(mlx|numpy|transformers)\b", imports)


def test_a_prompt_cache_names_its_model_from_any_folder(distq, llama, tmp_path, monkeypatch):
    cache, ask = tmp_path / "c.safetensors", ["generate", "-p", " kilo", "--max-tokens", 3]
    monkeypatch.chdir(llama.parent)
    assert distq("generate", "-m", llama.name, "-p", "dame", "--save-prompt-cache", cache)[0] == 0
    monkeypatch.chdir(tmp_path)
    named = distq(*ask, "--prompt-cache-file", cache, "-m", llama)
    assert distq(*ask, "--prompt-cache-file", cache)[:2] == named[:2] and named[0] == 0
    assert "--model is required" in distq(*ask)[2]


def test_m_with_a_number_is_explained_and_a_second_model_is_announced(distq, llama):
    status, _, err = distq("generate", "--model", llama, "-m", 10, "-p", "dame")
    assert (status, "Write --max-tokens 10" in err) == (2, True)
    status, _, err = distq("generate", "-m", "./no", "-m", llama, "-p", "dame", "--max-tokens", 1)
    assert (status, "more than once" in err) == (0, True)


def test_a_random_seed_is_reported_and_repeats_the_answer(distq, llama):
    ask = ["generate", "-m", llama, "-p", "dame", "--temp", 2, "--max-tokens", 8, "--seed"]
    _, out, err = distq(*ask, "random")
    seed = err.partition("Seed: ")[2].split()[0]
    assert distq(*ask, seed)[1] == out and seed not in distq(*ask, "random")[2]
