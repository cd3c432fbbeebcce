"""`distq export`, and the C++ runner, which is built here once."""

import json
import random
import shutil
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from distq.export import shapeless
from tests import ranks, tiny
from tests.cli.test_quantize import edit_weights
from tests.generate.answers import chat, stock_ids

pytestmark = pytest.mark.xdist_group("runner")
MODERN_WORDS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    build = tmp_path_factory.mktemp("runner")
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Unoptimised"]
    if not shutil.which("cmake"):
        pytest.skip("the runner needs cmake")
    line = ["cmake", "-S", ranks.ROOT / "runner", "-B", build, *options]
    configured = subprocess.run(line, capture_output=True, text=True)
    if configured.returncode and "ICU" in configured.stderr:
        pytest.skip("the runner needs ICU: brew install icu4c, or apt install libicu-dev")
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)

    def run(*arguments, text=""):
        line = [build / "distq-runner", *map(str, arguments)]
        done = subprocess.run(line, input=text.encode(), capture_output=True, env={})
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture
def export(distq, tmp_path):
    def run(folder, *flags):
        status, out, err = distq("export", folder, "-o", tmp_path / "f.mlxfn", "--json", *flags)
        assert status == 0, err
        return json.loads(out)["file"]

    return run


def ids(report, title):
    return list(map(int, report.partition(f"{title} ids:")[2].splitlines()[0].split()))


def test_the_runner_gives_stocks_tokens_as_its_cache_grows(runner, export, checkpoint):
    file, tokenizer = export(checkpoint), mlx_lm.utils.load_tokenizer(checkpoint)
    words = tokenizer.encode(tiny.prose(400, seed=1), add_special_tokens=False)
    # The second takes two chunks, and its answer runs past the second step of the cache.
    for prompt in ("d", tokenizer.decode(words[:485])):
        status, out, err = runner(
            file, "-p", "-", "--max-tokens", 24, "--print-tokens", text=prompt
        )
        assert status == 0 and "tokens per second" in err
        assert ids(err, "Answer") == stock_ids(checkpoint, chat(prompt), 24)
        assert out.rstrip("\ufffd\n") == tokenizer.decode(ids(err, "Answer")).removeprefix(
            " "
        ).rstrip("\ufffd\n")
    assert 488 < len(ids(err, "Prompt")) < 512

    samples = [runner(file, "-p", "d", "--temp=1", f"--seed={seed}")[1] for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    for arguments, code, said in (
        ([file, "-p", ""], 2, "prompt is empty"),
        ([file, "--prompt=a=b", "--print-tokens=1"], 2, "takes no value"),
        ([file, "-p", "d", "--temp", -1], 2, "--temp -1"),
        ([file, "-p", "x " * 400], 1, "Shorten the prompt"),
        ([checkpoint / "config.json", "-p", "d"], 1, "distq export"),
    ):
        status, out, err = runner(*arguments)
        assert (status, out) == (code, "") and said in err


def test_the_runner_runs_what_releases_exported(runner):
    files = sorted((ranks.ROOT / "tests/releases").glob("*/export.mlxfn"))
    assert files
    for file in files:
        status, _, err = runner(file, "-p", "dame", "--max-tokens", 4, "--print-tokens")
        assert (status, ids(err, "Answer")) == (
            0,
            stock_ids(file.parent / "checkpoint", "<s>dame", 4),
        )


@pytest.mark.parametrize("style", ["gpt2", "digits", "modern"])
def test_the_runner_splits_text_as_the_tokenizer_does(runner, export, source, tmp_path, style):
    folder = shutil.copytree(source, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "modern")
    if style == "digits":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), last])
    if style == "modern":
        split = pre_tokenizers.Split(Regex(MODERN_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, last])
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    pieces = [*tiny.prose(30, seed=0).split(), *"  \n\t\xa0.é日🙂1²", "e\u0301", "'S", "</s>", "<s"]
    text = "".join(random.Random(0).choices(pieces, k=160))
    flags = ("-p", "-", "--max-tokens", 1, "--ignore-chat-template", "--print-tokens")
    assert ids(runner(export(folder), *flags, text=text)[2], "Prompt") == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("kind", "changes", "bits"),
    [
        ("gpt2", {}, 3),
        ("gpt_neox", {}, 4),
        ("gemma2", {}, 6),
        (
            "llama",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12},
            8,
        ),
    ],
)
def test_the_function_gives_the_models_logits(export, make_model, tmp_path, kind, changes, bits):
    out = tmp_path / "out"
    mlx_lm.convert(str(make_model(kind, **changes)), str(out), quantize=True, q_bits=bits)
    function, metadata = mx.import_function(export(out, "--dtype", "float32"), return_metadata=True)
    shapes = [line.split()[1:3] for line in metadata.splitlines() if line.startswith("cache ")]
    cache = [mx.zeros((1, int(heads), 40, int(width))) for heads, width in shapes]
    tokens = mx.arange(5, 36, dtype=mx.uint32)[None]
    _, *cache = function(tokens[:, :29], mx.array(0), mx.arange(40), *cache)
    logits, *_ = function(tokens[:, 29:], mx.array(29), mx.arange(40), *cache)
    model = mlx_lm.load(str(out))[0]
    model.set_dtype(mx.float32)
    np.testing.assert_allclose(logits, model(tokens)[:, 29:], atol=2e-3)


def test_what_cannot_be_exported_is_named_and_nothing_is_lost(
    distq, make_model, llama, tmp_path, monkeypatch
):
    folder = shutil.copytree(llama, tmp_path / "in" / "model")
    assert distq("export", folder)[0] == 0
    file = tmp_path / "in" / "model.mlxfn"
    before = file.read_bytes()

    def refusal(model, *flags):
        status, _, err = distq("export", model, "-o", file, *flags)
        assert status == 1 and file.read_bytes() == before
        assert sorted(file.parent.iterdir()) == [folder, file]
        return err

    assert "--overwrite" in refusal(llama)
    assert "(model type mixtral) cannot be" in refusal(make_model("mixtral"), "--overwrite")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert "SentencePiece" in refusal(folder, "--overwrite")
    monkeypatch.setattr(shapeless, "_rotated", lambda x, *_, **__: x)
    assert "its logits are off" in refusal(llama, "--overwrite")


def test_a_float_type_that_overflows_is_widened_unless_it_was_asked_for(
    distq, make_model, tmp_path
):
    folder = shutil.copytree(make_model(dtype="float16"), tmp_path / "model")
    edit_weights(folder, lambda w: w["model.layers.0.mlp.down_proj.weight"].__imul__(3e4))
    status, _, err = distq("export", folder, "--dtype", "float16")
    assert (status, "overflows. Pass --dtype float32" in err) == (1, True)
    status, _, err = distq("export", folder)
    assert (status, "exported in float32" in err) == (0, True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [tiny.REAL_CHAT_MODEL, "openai-community/gpt2"])
def test_a_real_model_s_default_export_runs_and_a_broken_one_is_refused(
    runner, export, distq, tmp_path, monkeypatch, name
):
    out = tmp_path / "out"
    assert distq("quantize", "-m", name, "--mlx-path", out, "--preset=nearest", "--bits=8")[0] == 0
    flags = ["--prompt=1, 2, 3, 4, 5, 6,", "--ignore-chat-template", "--print-tokens"]
    status, text, err = runner(export(out), *flags, "--max-tokens=300")
    assert (status, len(ids(err, "Answer")), text.startswith("7, 8, 9, 10,")) == (0, 300, True)
    monkeypatch.setattr(shapeless.SlotCache, "make_mask", lambda cache, *_, **__: cache._ages >= -1)
    assert "its logits are off" in distq("export", out)[2]
