import json
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load

from distq.methods import tesseraq
from distq.methods.distillation import Tuning
from distq.sources.locating import locate
from tests import stock, tiny


@pytest.mark.parametrize("model_type", ["gemma2", "phi3", "gpt_neox"])
def test_calibration_beats_round_to_nearest_in_stock_mlx_lm(quantize, make_model, model_type):
    source = make_model(model_type)
    tokens = load(str(source))[1].encode(tiny.prose(400, seed=9))
    windows = np.array(tokens[:480]).reshape(10, 48)
    nearest, _ = quantize(source, "--bits", 3, "--preset", "nearest", name="nearest")
    tuned, report = quantize(
        source, "--bits", 3, "--awq", "--tesseraq-steps", 8, "--num-samples", 32
    )
    assert stock.kl(source, tuned, windows) < 0.85 * stock.kl(source, nearest, windows)
    for block in report["blocks"]:
        assert block["losses"][block["kept"]] == min(block["losses"].values())


@pytest.mark.bytewise
def test_what_is_remembered_across_folds_is_what_would_be_computed(quantize, llama, monkeypatch):
    def scale_everything(weights, importance, channels, *_):
        return 1 + 0.1 * (channels % 4)

    monkeypatch.setattr("distq.methods.awq.search_scales", scale_everything)
    remembering, report = quantize(llama, "--awq", name="remembering")
    assert {block["kept"] for block in report["blocks"]} == {"calibrated"}
    monkeypatch.setattr("distq.stages.observer.BlockObserver._remember", lambda *_: None)
    assert tiny.contents(quantize(llama, "--awq")[0]) == tiny.contents(remembering)


@pytest.mark.bytewise
def test_a_stage_that_harms_a_block_is_dropped(quantize, llama, monkeypatch):
    fast, _ = quantize(llama, name="fast")
    wild = dict.fromkeys(["lean", "stretch", "shift", "gain"], 5.0)
    monkeypatch.setattr("distq.methods.tesseraq._rates", lambda *_: wild)
    harmed, report = quantize(llama, "--tesseraq-steps", 4)
    assert {block["kept"] for block in report["blocks"]} == {"calibrated"}
    assert (harmed / "model.safetensors").read_bytes() == (fast / "model.safetensors").read_bytes()


@pytest.mark.bytewise
def test_distillation_that_does_harm_stops_at_its_first_check(quantize, llama, monkeypatch):
    steps, stepped = set(), Tuning.stepped

    def wild(tuning, gradients, step, _):
        steps.add(step)
        return stepped(tuning, gradients, step, 5000)

    fast, _ = quantize(llama, name="fast")
    monkeypatch.setattr(Tuning, "stepped", wild)
    harmed, _ = quantize(llama, "--distill-steps", 5)
    assert steps == {0, 1, 2}
    assert (harmed / "model.safetensors").read_bytes() == (fast / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def real_block(real_model, tmp_path_factory):
    """GPT-2, cut to its first block."""
    source = locate(real_model)
    source.fetch_weights()
    folder = tmp_path_factory.mktemp("real")
    weights = mx.load(str(source.path / "model.safetensors"))
    kept = {k: v for k, v in weights.items() if k.startswith("h.0.") or not k.startswith("h.")}
    mx.save_safetensors(str(folder / "model.safetensors"), kept)
    (folder / "config.json").write_text(json.dumps(source.config | {"n_layer": 1}))
    (folder / "tokenizer.json").write_bytes((source.path / "tokenizer.json").read_bytes())
    return folder


@pytest.mark.slow
def test_tesseraq_alone_clearly_improves_a_real_block(distq, real_block, tmp_path):
    english = tmp_path / "english.txt"
    english.write_text(" ".join(topics.values()))
    flags = ["--preset", "nearest", "--tesseraq-steps", 40, "--bits", 3, "--embed-bits", 8]
    flags += ["--num-samples", 48, "--sequence-length", 64, "--batch-size", 2, "--json"]
    _, out, _ = distq(*tiny.job(real_block, tmp_path / "out", english), *flags)
    losses = json.loads(out)["blocks"][0]["losses"]
    assert losses.keys() == {"nearest", "tesseraq"}
    assert losses["tesseraq"] < 0.7 * losses["nearest"]


def test_block_finetuning_needs_enough_text_and_is_dropped_if_it_harms(
    quantize, make_model, monkeypatch, tmp_path
):
    source, rates = make_model(num_hidden_layers=1, intermediate_size=128), []
    flags = ["--bits", 2, "--num-samples", 48, "--batch-size", 12, "--overwrite", "--restart"]

    def loss_at(rate, steps):
        monkeypatch.setattr(
            "distq.methods.block_finetuning._rate", lambda *_: rates.append(rate) or rate
        )
        return quantize(source, *flags, "--tesseraq-steps", steps)[1]["blocks"][0]["losses"][
            "calibrated"
        ]

    plain = loss_at(1, 4)
    assert not rates
    assert loss_at(0, 6) == loss_at(5, 6) == pytest.approx(plain, rel=0.05)
    assert len(rates) == 8
    assert "fine-tuning did not help" in (tmp_path / "out.distq.jsonl").read_text()


@pytest.mark.parametrize("preset", ["fast", "balanced", "best", "awq", "tesseraq"])
def test_only_the_papers_presets_change_the_basis_and_their_cards_say_so(quantize, llama, preset):
    short = ["--tesseraq-steps", 2] * (preset not in ("fast", "awq"))
    short += ["--anneal-steps", 1] * (preset in ("balanced", "best"))
    short += ["--distill-steps", 2] * (preset == "best")
    out, _ = quantize(llama, "--preset", preset, *short)
    ours, theirs = stock.weights(out), stock.weights(llama)
    moved = max(float(abs(ours[n] / theirs[n] - 1).max()) for n in theirs if "norm" in n)
    warns = "Adapters that were trained on the source" in (out / "README.md").read_text()
    assert (moved > 0.1, warns) == (preset in ("awq", "tesseraq"),) * 2


def test_tesseraq_knows_where_each_weight_lay_when_plain_rounding_wins(
    quantize, make_model, monkeypatch
):
    starts, begin = [], tesseraq.SoftRounding.begin
    monkeypatch.setattr(tesseraq.SoftRounding, "begin", lambda s: starts.append(s) or begin(s))
    monkeypatch.setattr("distq.methods.asymmetric.best_share", lambda *_: mx.array(1e3))
    _, report = quantize(make_model(tie_word_embeddings=True), "--tesseraq-steps", 1)
    losses = report["blocks"][-1]["losses"]
    assert losses["nearest"] < losses["calibrated"]
    assert all(mx.abs(one.offsets).mean() > 0.2 for one in starts[-1].rounded.values())


def test_distillation_changes_only_the_grids_of_the_same_checkpoint_and_lowers_its_kl(
    quantize, llama
):
    flags = ["--bits", 2, "--preset", "nearest", "--tesseraq-steps", 1]
    before, plain = quantize(llama, *flags, name="before")
    after, distilled = quantize(llama, *flags, "--distill-steps", 8)
    one, other = (mx.load(str(out / "model.safetensors")) for out in (before, after))
    changed = {one[name].dtype for name in one if not mx.array_equal(one[name], other[name])}
    assert changed == {mx.bfloat16}
    assert distilled["quality"]["kl"] < plain["quality"]["kl"]
