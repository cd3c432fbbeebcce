import importlib
import shutil

import mlx.core as mx
import pytest

import distq
from tests import tiny
from tests.generate.answers import ask, chat, stock_ids

OPENING, QUESTION = tiny.prose(24, seed=4).strip(), " dame"


@pytest.fixture
def stock_command(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        capsys.readouterr()
        importlib.import_module(f"mlx_lm.{name}").main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def saved(model, tmp_path):
    assert ask(model, OPENING, 0, save_prompt_cache=tmp_path / "p.safetensors").ids == []
    return tmp_path / "p.safetensors"


def test_our_cache_serves_us_and_mlx_lm(model, checkpoint, saved, stock_command):
    for drafts in (0, 3):
        found = ask(model, QUESTION, 16, drafts, prompt_cache_file=saved)
        assert found.ids == stock_ids(checkpoint, chat(OPENING + QUESTION))
        assert found.ending.cached_tokens > 30
    flags = ("--prompt-cache-file", saved, "-p", QUESTION, "-m", 16, "--verbose", "F")
    assert stock_command("generate", *flags).rstrip("\ufffd\n") == found.text
    assert mx.load(str(saved), return_metadata=True)[1]["0.distq_format_version"] == "1"


def test_saving_does_not_change_the_answer(model, checkpoint, saved):
    found = ask(model, QUESTION, save_prompt_cache=saved)
    assert found.ids == stock_ids(checkpoint, chat(QUESTION))


def test_a_cache_of_mlx_lm_is_read(model, checkpoint, source, tmp_path, stock_command):
    file = tmp_path / "p.safetensors"
    making = ("cache_prompt", "--model", checkpoint, "--prompt", OPENING, "--prompt-cache-file")
    stock_command(*making, file)
    for drafts in (0, 3):
        found = ask(model, QUESTION, 16, drafts, prompt_cache_file=file)
        assert found.ids == stock_ids(checkpoint, chat(OPENING + QUESTION))
    with pytest.raises(distq.DistqError, match="from another model"):
        distq.load(source).generate(QUESTION, prompt_cache_file=file)

    stock_command(*making, file, "--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0)
    assert ask(model, QUESTION, 2, prompt_cache_file=file).ids == found.ids[:2]
    with pytest.raises(distq.DistqError, match="--kv-bits 8 --kv-group-size 32"):
        model.generate(QUESTION, prompt_cache_file=file, kv_bits=4)


def test_a_16_bit_checkpoint_shares_caches_with_mlx_lm(llama, make_model, tmp_path, stock_command):
    folder, file = shutil.copytree(llama, tmp_path / "model"), tmp_path / "p.safetensors"
    model = distq.load(folder)
    ask(model, OPENING, 0, save_prompt_cache=file)
    assert "Generation: 2" in stock_command("generate", "--prompt-cache-file", file, "-m", 2)
    stock_command(
        "cache_prompt", "--model", folder, "--prompt", OPENING, "--prompt-cache-file", file
    )
    expected = ask(model, OPENING + QUESTION, 1).tokens[0].logprob
    found = ask(model, QUESTION, 1, prompt_cache_file=file).tokens[0].logprob
    assert found == pytest.approx(expected, abs=0.1)

    shutil.copytree(make_model(num_key_value_heads=4), folder, dirs_exist_ok=True)
    with pytest.raises(distq.DistqError, match="its layers do not match"):
        distq.load(folder).generate(QUESTION, prompt_cache_file=file)


def test_a_cache_that_is_foreign_newer_or_cut_short_is_refused(model, source, saved):
    with pytest.raises(distq.DistqError, match="from another model"):
        distq.load(source).generate(QUESTION, prompt_cache_file=saved)
    whole = saved.read_bytes()
    newer = whole.replace(b'format_version":"1"', b'format_version":"2"')
    for content, said in (
        (newer, "Upgrade"),
        (whole[:-999], "not a prompt"),
        (b"", "not a prompt"),
    ):
        saved.write_bytes(content)
        with pytest.raises(distq.DistqError, match=said):
            model.generate(QUESTION, prompt_cache_file=saved)


def test_a_cache_is_never_saved_over_weights_or_among_them(model, checkpoint, source):
    for path, said in (
        (source / "model.safetensors", "is not a prompt cache"),
        (checkpoint / "p.safetensors", "inside the model"),
        (source / "p.bin", "does not end in"),
        (source / "absent" / "p.safetensors", "not in a folder"),
    ):
        with pytest.raises(distq.DistqError, match=said):
            model.generate(QUESTION, save_prompt_cache=path)
