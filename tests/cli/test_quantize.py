import json
import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

from distq.cli import _parser
from distq.cli.flags import fill
from distq.settings import QuantizeSettings
from distq.settings.checks import as_flags
from tests import tiny


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_weights(folder, change):
    weights = mx.load(str(folder / "model.safetensors"))
    change(weights)
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def rename(folder, name):
    (folder / "model.safetensors").rename(folder / name)


def only_an_index(model, shard):
    rename(model, "a.safetensors")
    write_index(model, shard)


def write_index(folder, *shards):
    index = {"weight_map": {f"tensor.{number}": shard for number, shard in enumerate(shards)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--bits", 7], 2, "2, 3, 4, 5, 6, 8"),
        (["--embed-group-size", 48], 2, "32, 64, 128"),
        (["--preset", "quick"], 2, "nearest, fast"),
        (["--num-samples", 0], 2, "--num-samples 0"),
        (["--bits", "four"], 2, "--help"),
        (["--sequence-length", 129], 2, "at most 128"),
        (["--num-samples", 5000], 1, "Too little text"),
        (["--data", "absent.txt"], 1, "no file absent.txt"),
        (["-m", "./no/such/folder"], 1, "Check the spelling"),
        (["-m", "nobody/no-such-model"], 1, "Check the spelling"),
    ],
)
def test_bad_flags_are_refused_with_a_remedy(
    distq, llama, text_file, tmp_path, monkeypatch, flags, status, said
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = flags[1] if flags[0] == "-m" else llama
    found, out, err = distq(*tiny.job(model, tmp_path / "out", text_file), *flags)
    assert (found, out) == (status, "")
    assert said in err and "Traceback" not in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda m: edit_config(m, quantization={"bits": 4, "group_size": 64}), "already quantized"),
        (lambda m: edit_config(m, model_type="bert"), "model type bert"),
        (lambda m: edit_config(m, model_file="x.py"), "--trust-remote-code"),
        (lambda m: edit_config(m, num_hidden_layers=3), "missing weights"),
        (lambda m: edit_config(m, num_hidden_layers=1), "surplus weights"),
        (lambda m: edit_config(m, intermediate_size=128), "misshapen weights"),
        (lambda m: (m / "config.json").unlink(), "no config.json"),
        (lambda m: (m / "config.json").write_text("{"), "unreadable"),
        (lambda m: (m / "tokenizer.json").unlink(), "tokenizer"),
        (
            lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"),
            "PyTorch",
        ),
        (lambda m: truncate(m / "model.safetensors"), "damaged"),
        (lambda m: (m / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda m: (m / "model.safetensors").rename(m / "model.Q4_0.gguf"), "only as GGUF"),
        (lambda m: rename(m, "model-00001-of-00002.safetensors"), "only 1 of its 2 shards"),
        (lambda m: write_index(m, "model.safetensors", "b.safetensors"), "lacks 1 of the 2 shards"),
        (lambda m: only_an_index(m, "../other/model.safetensors"), "points outside"),
        (lambda m: only_an_index(m, str(m / "model.safetensors")), "points outside"),
        (lambda m: only_an_index(m, "pytorch_model.bin"), "no safetensors file"),
        (lambda m: edit_config(m, architectures=["LlamaForSequenceClassification"]), "classifier"),
        (lambda m: edit_config(m, model_type="t5", is_encoder_decoder=True), "encoder"),
        (
            lambda m: (
                edit_config(m, quantization_config={"quant_method": "gptq"}),
                edit_weights(m, lambda w: w.update(qweight=mx.zeros((4, 4), mx.int32))),
            ),
            "already quant",
        ),
        (lambda m: (m / "config.json").rename(m / "adapter_config.json"), "--adapter-path"),
        (
            lambda m: edit_weights(
                m, lambda w: w["model.layers.1.mlp.up_proj.weight"].__imul__(mx.inf)
            ),
            "not finite",
        ),
    ],
)
def test_bad_sources_are_refused_with_a_remedy(distq, llama, text_file, tmp_path, damage, said):
    damage(shutil.copytree(llama, tmp_path / "source"))
    status, _, err = distq(*tiny.job(tmp_path / "source", tmp_path / "out", text_file))
    assert status == 1
    assert said in err and "Traceback" not in err
    assert not (tmp_path / "out").exists()


def test_tied_embeddings_cannot_take_two_widths(distq, make_model, text_file, tmp_path):
    job = tiny.job(make_model("gpt2"), tmp_path / "out", text_file)
    status, _, err = distq(*job, "--embed-bits", 4, "--head-bits", 8)
    assert (status, "one table" in err) == (2, True)


def test_nearest_needs_no_data_and_still_gives_a_verdict(distq, llama, tmp_path):
    status, out, err = distq(
        "quantize", "-m", llama, "--mlx-path", tmp_path / "o", "--preset", "nearest"
    )
    assert status == 0
    assert "built-in passage" in err
    assert out.splitlines()[-1].startswith("Verdict")


def test_a_ruined_model_is_kept_but_is_no_success(distq, llama, text_file, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    edit_weights(source, lambda w: w["lm_head.weight"].__imul__(20))
    job = tiny.job(source, tmp_path / "out", text_file)
    status, out, _ = distq(*job, "--preset", "nearest", "--bits", 2)
    assert (status, "RUINED" in out) == (3, True)
    assert (tmp_path / "out" / "config.json").exists()


def test_piped_output_is_plain_and_names_stay_text(distq, llama, text_file, tmp_path):
    name = "[bold red]x[red]\x1b[2J"
    data = shutil.copy(text_file, tmp_path / f"{name}.txt")
    status, out, err = distq(*tiny.job(llama, tmp_path / name, data), "--tesseraq-steps", 2)
    assert status == 0
    assert "\x1b" not in out + err
    assert "[bold red]x[red]" in out and "[bold red]x[red]" in err
    assert all(stage in err for stage in ("Block  1", "nearest", "calibrated", "tesseraq"))


def test_settings_survive_the_trip_through_flags():
    settings = QuantizeSettings(
        model="-a 'b' $c", bits=3, awq=False, correction=True, overwrite=True
    )
    assert (
        fill(QuantizeSettings, _parser().parse_args(["quantize", *as_flags(settings)])) == settings
    )


def test_help_loads_nothing_heavy():
    code = "import sys, distq.cli; distq.cli._parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"mlx", "numpy", "transformers", "rich"} & set(loaded.stdout.split())


def test_on_a_terminal_the_result_follows_the_bars_on_their_stream(
    distq, llama, text_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("distq.cli.display.reaches_terminal", lambda _: True)
    _, out, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert out == ""
    assert "Verdict" in err.splitlines()[-1]


@pytest.mark.parametrize("name", ["-m", "--adapter-path", "--upload-repo"])
def test_of_two_models_neither_is_dropped(distq, name):
    status, _, err = distq("quantize", "--model", "a", name, "a", name, "b")
    assert (status, "as a and as b" in err) == (2, True)
