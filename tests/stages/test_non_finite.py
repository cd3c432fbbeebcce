import dataclasses
import shutil

import mlx.core as mx
import pytest

from distq.stages import sums_over_ranks
from tests import stock, tiny
from tests.cli.test_quantize import edit_weights


def all_finite(checkpoint):
    return all(mx.all(mx.isfinite(weight)) for weight in stock.weights(checkpoint).values())


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda hessian: hessian * mx.nan, "not finite, so it is rounded without them"),
        (lambda hessian: 9 * hessian - 8 * mx.diag(mx.diag(hessian)), "needed more damping"),
    ],
)
def test_bad_statistics_are_survived_and_reported(
    distq, llama, text_file, tmp_path, monkeypatch, spoil, said
):
    collect = sums_over_ranks.statistics

    def spoilt(*arguments):
        found = collect(*arguments)
        return (
            dataclasses.replace(found, hessian=spoil(found.hessian))
            if len(found.hessian) == 256
            else found
        )

    monkeypatch.setattr(sums_over_ranks, "statistics", spoilt)
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert status == 0
    assert any("mlp.down_proj" in line and said in line for line in err.splitlines()), err
    assert all_finite(tmp_path / "out")


def test_a_head_in_several_runs_reports_bad_statistics_once(
    distq, make_model, text_file, tmp_path, monkeypatch
):
    collect = sums_over_ranks.statistics

    def spoilt(*arguments):
        found = collect(*arguments)
        return dataclasses.replace(found, hessian=found.hessian * mx.nan)

    monkeypatch.setattr(sums_over_ranks, "statistics", spoilt)
    monkeypatch.setattr("distq.stages.tables.WEIGHTS_AT_ONCE", 2**12)
    status, _, err = distq(*tiny.job(make_model("gpt_neox"), tmp_path / "out", text_file))
    assert status == 0
    assert err.count("embed_out: its input statistics are not finite") == 1, err
    assert all_finite(tmp_path / "out")


def test_diverging_gradient_stages_are_dropped_and_reported(
    distq, llama, text_file, tmp_path, monkeypatch
):
    average = sums_over_ranks.average

    def diverged(terms, *rest):
        return average([({k: g * mx.nan for k, g in term.items()}, n) for term, n in terms], *rest)

    monkeypatch.setattr(sums_over_ranks, "average", diverged)
    monkeypatch.setattr("distq.methods.distillation.at_logits", lambda logits, _: logits * mx.nan)
    flags = ["--tesseraq-steps", 1, "--distill-steps", 1]
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert status == 0
    assert "the tesseraq loss is not finite" in err and "not kept" in err
    assert all_finite(tmp_path / "out")


def test_scales_beyond_float16_stop_the_job_and_name_the_layer(distq, llama, text_file, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    edit_weights(source, lambda w: w["model.layers.1.mlp.down_proj.weight"].__imul__(1e7))
    status, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), "--dtype", "float16")
    assert status == 1
    assert "model.layers.1.mlp.down_proj" in err and "--dtype bfloat16" in err
    assert not (tmp_path / "out").exists()
