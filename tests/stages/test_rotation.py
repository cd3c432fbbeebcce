import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.events import ignore
from distq.methods.rotation import Rotation
from distq.sources.locating import locate
from distq.tracing.model import TracedModel
from distq.tracing.residual import DoesNotFold, find_rotation
from distq.tracing.spill import Budget
from tests import stock, tiny

WINDOWS = np.arange(96).reshape(3, 32)


def found_for(source):
    traced = TracedModel(locate(str(source)), False, Cluster())
    return traced, find_rotation(traced, WINDOWS[0], 1, Budget(2**30), ignore)


@pytest.mark.parametrize("width", [96, 257])
def test_a_rotation_is_orthogonal_keeps_the_mean_and_spreads_each_channel(width):
    matrix = np.array(Rotation(7, {}).of(mx.eye(width)))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    np.testing.assert_allclose(matrix.sum(0), 1, atol=1e-4)
    assert np.abs(matrix).max() < 5 / width**0.5


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt_neox", "mixtral"])
def test_stock_mlx_lm_computes_the_same_in_the_new_basis(make_model, tmp_path, model_type):
    source = make_model(model_type, dtype="float32")
    traced, rotation = found_for(source)
    parts = (traced.turned(rotation).read(part) for part in (None, 0, 1))
    turned = shutil.copytree(source, tmp_path / "turned")
    mx.save_safetensors(
        str(turned / "model.safetensors"), {n: a for p in parts for n, a in p.items()}
    )
    assert stock.kl(source, turned, WINDOWS) < 1e-7
    before, after = stock.weights(source), stock.weights(turned)
    assert not any(mx.allclose(after[name], w) for name, w in before.items() if w.ndim > 1)


def test_what_cannot_follow_is_left_alone(make_model, monkeypatch):
    with pytest.raises(DoesNotFold, match="tied"):
        found_for(make_model(tie_word_embeddings=True))
    monkeypatch.setattr(
        "mlx_lm.models.llama.MLP.__call__", lambda mlp, x: mx.tanh(mlp.down_proj(mlp.up_proj(x)))
    )
    with pytest.raises(DoesNotFold, match="block 0 would change"):
        found_for(make_model())


def test_it_helps_a_model_with_outliers_and_verify_still_compares_parts(
    quantize, distq, make_model, text_file
):
    source = make_model(spiky=True)
    turned, _ = quantize(source, "--bits", 3, "--rotation")
    plain, _ = quantize(source, "--bits", 3, name="plain")
    assert stock.kl(source, turned, WINDOWS) < 0.92 * stock.kl(source, plain, WINDOWS)
    assert ["Adapters" in (out / "README.md").read_text() for out in (turned, plain)] == [
        True,
        False,
    ]
    flags = ["--data", text_file, "--num-samples", 2, "--sequence-length", 32, "--max-tokens", 0]
    ours, theirs = json.loads(distq("verify", turned, plain, "--json", *flags)[1])["checkpoints"]
    assert all(a["own"] < 2 * b["own"] for a, b in zip(ours["parts"], theirs["parts"], strict=True))
    assert ours["quality"]["source_perplexity"] == theirs["quality"]["source_perplexity"]


def test_a_model_that_cannot_follow_is_quantized_in_its_own_basis(
    distq, make_model, text_file, tmp_path
):
    source = make_model("gemma2", tie_word_embeddings=False)
    _, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), "--rotation")
    assert "--rotation needs an untied head" in err
    assert json.loads((tmp_path / "out/distq.json").read_text())["basis"] is None
