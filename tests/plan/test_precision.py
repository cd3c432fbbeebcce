import json
import re
import shlex

import numpy as np
import pytest
from mlx_lm import load

from benchmarks.sweep.sources import save_source
from distq.plan.precisions import Precisions
from distq.settings import Precision
from tests import stock, tiny, vision
from tests.shapes import planned
from tests.sources.saving import arrays_of, release


def fresh_kl(source, checkpoint):
    tokens = load(str(source))[1].encode(tiny.prose(1500, seed=9))
    return stock.kl(source, checkpoint, np.array(tokens[:1920]).reshape(40, 48))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_target_is_met_from_below_and_beats_uniform(quantize, make_model, model_type):
    source = make_model(model_type)
    uniform, flat = quantize(source, "--bits", 3, "--embed-bits", 8, name="uniform")
    mixed, report = quantize(source, "--target-bits", flat["bits_per_weight"])
    assert 0.99 * flat["size_bytes"] <= report["size_bytes"] <= flat["size_bytes"]
    assert fresh_kl(source, mixed) < 0.8 * fresh_kl(source, uniform)


def test_pins_hold_under_a_size_target(quantize, llama):
    pins = ["--layer-bits", "*.mlp.*=2", "--layer-bits", "*.1.mlp.up_proj=8", "--head-bits", 5]
    out, report = quantize(llama, "--target-size", "0.2MB", *pins)
    config = json.loads((out / "config.json").read_text())["quantization"]
    paths = ["model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj", "lm_head"]
    assert [config.get(path, config)["bits"] for path in paths] == [2, 8, 5]
    assert report["size_bytes"] <= 200_000


def test_an_unreachable_target_is_refused_with_the_least_that_works(
    distq, quantize, llama, text_file, tmp_path
):
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), "--target-bits", 2)
    assert status == 2
    least = re.search(r"--target-bits ([\d.]+\d)", err)[1]
    assert quantize(llama, "--target-bits", least)[1]["bits_per_weight"] == pytest.approx(
        float(least), abs=1e-3
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--layer-bits", "*.wq=4"], "matches no layer"),
        (["--layer-bits", "*=7"], "PATTERN=BITS"),
        (["--target-size", "14"], "like 14GB"),
        (["--target-bits", "nan"], "out of range"),
        (["--target-bits", 4, "--target-size", "1GB"], "only one"),
    ],
)
def test_bad_precision_flags_are_refused(distq, llama, text_file, tmp_path, flags, said):
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert (status, said in err) == (2, True)


def test_sensitivity_lowers_kl(quantize, llama):
    flags = ["--bits", 3, "--embed-bits", 8, "--num-samples", 64]
    plain, weighted = (
        quantize(llama, *flags, name="plain")[0],
        quantize(llama, *flags, "--sensitivity")[0],
    )
    assert fresh_kl(llama, weighted) < 0.95 * fresh_kl(llama, plain)


def test_distillation_lowers_kl(quantize, llama):
    flags = ["--preset", "nearest", "--bits", 2, "--num-samples", 32]
    plain, _ = quantize(llama, *flags, name="plain")
    distilled, _ = quantize(llama, *flags, "--distill-steps", 24)
    assert fresh_kl(llama, distilled) < 0.95 * fresh_kl(llama, plain)


def test_a_model_s_taste_for_bits_is_priced_and_a_target_overrules_it(distq, text_file, tmp_path):
    job = [*tiny.job(save_source(tmp_path / "m", "granitemoe"), tmp_path / "o", text_file)]
    job += ["--dry-run", "--json", "--group-size", 32]

    def bits(*flags):
        status, out, err = distq(*job, *flags)
        assert status == 0, err
        layers = json.loads(out)["layers"]
        by_kind = {path.rpartition(".")[2]: layer["bits"] for path, layer in layers.items()}
        return by_kind["down_proj"], by_kind["layer"], err

    *found, said = bits()
    assert found == [8, 8] and "bits a weight. To lift that" in said
    *found, said = bits(*shlex.split(re.search("To lift that, pass (.*), or", said)[1]))
    assert found == [4, 8] and "To lift that" not in said
    down, router, _ = bits("--target-bits", 3.5)
    assert down < 5 and router == 8


def test_a_target_in_bits_is_the_language_model_s_and_a_size_is_the_whole(quantize, tmp_path):
    (source := tmp_path / "source").mkdir()
    flags = ["--preset", "nearest", "--num-samples", 2]
    _, report = quantize(vision.save_model(source), *flags, "--target-bits", 4.5)
    assert 4.45 < report["bits_per_weight"] <= 4.5
    size = f"{report['size_bytes'] / 1e3}kB"
    assert (
        quantize(source, *flags, "--target-size", size, name="sized")[1]["size_bytes"]
        == report["size_bytes"]
    )


def test_a_layer_that_no_gradient_reaches_is_not_starved(quantize, llama, tmp_path):
    """Behind an output projection of zeros, attention has no effect on this text."""
    arrays, attention = arrays_of(llama), "model.layers.0.self_attn"
    arrays[f"{attention}.o_proj.weight"] *= 0
    source = release(llama, tmp_path / "m", {"model.safetensors": arrays})
    out, _ = quantize(source, "--target-bits", 5)
    entries = json.loads((out / "config.json").read_text())["quantization"]
    assert all(entries.get(f"{attention}.{name}_proj", entries)["bits"] >= 5 for name in "qkv")


def test_bits_is_a_size_that_the_default_spends_better_than_uniform_bits(quantize, llama):
    flags = ["--preset", "balanced", "--bits", 3, "--anneal-steps", 0, "--tesseraq-steps", 0]
    mixed, ours = quantize(llama, *flags)
    uniform, plain = quantize(llama, *flags, "--uniform", name="uniform")
    windows = np.arange(192).reshape(6, 32)
    assert 0.98 * plain["size_bytes"] < ours["size_bytes"] <= plain["size_bytes"]
    assert stock.kl(llama, mixed, windows) < 0.9 * stock.kl(llama, uniform, windows)
    assert "3-bit, for MLX" in (mixed / "README.md").read_text()


def test_flags_hold_when_the_default_mixes_and_the_plain_presets_do_not_mix():
    pins = {"group_size": 64, "embed_bits": 8, "layer_bits": ("*.0.self_attn.q_proj=2",)}
    precisions = planned("Llama-3-8B", 128 * 10**9, **pins).precisions
    assert {one.group_size for options in precisions.choices.values() for one in options} == {64}
    pinned = precisions.layers.keys() - precisions.choices.keys()
    assert pinned == {"model.embed_tokens", "lm_head", "model.layers.0.self_attn.q_proj"}
    for flags in ({"preset": "fast"}, {"preset": "awq"}, {"bits": 8}, {"uniform": True}):
        assert not planned("Llama-3-8B", 128 * 10**9, **flags).precisions.choices


def test_a_layer_whose_inputs_cannot_be_seen_is_priced_by_its_weights_gradient(quantize, tmp_path):
    source = save_source(tmp_path / "source", "glm4_moe_lite")
    arrays = arrays_of(source)
    for name in arrays:  # so that all that attention adds goes through a value layer that matters
        arrays[name] *= 30 if name.endswith("0.self_attn.unembed_out.weight") else 1
    source = release(source, tmp_path / "loud", {"model.safetensors": arrays})
    out, _ = quantize(source, "--preset", "nearest", "--no-uniform", "--bits", 3)
    entries = json.loads((out / "config.json").read_text())["quantization"]
    first, second = (
        entries.get(f"model.layers.{i}.self_attn.unembed_out", entries) for i in (0, 1)
    )
    assert first["bits"] > second["bits"]


def test_two_bits_are_dearer_under_gptq_which_has_little_room_there(quantize, llama, monkeypatch):
    ratios, choose = [], Precisions.choose

    def noting(precisions, target, costs, network):
        prices = costs["model.layers.0.mlp.up_proj"]
        ratios.append(prices[Precision(2, 64)] / prices[Precision(3, 64)])
        return choose(precisions, target, costs, network)

    monkeypatch.setattr(Precisions, "choose", noting)
    quantize(llama, "--target-bits", 4, "--preset", "nearest", name="plain")
    plain = ratios[-1]
    quantize(llama, "--target-bits", 4)
    assert 1.3 < ratios[-1] / plain < 1.7
