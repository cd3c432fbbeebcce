"""The sweep, on one model type of each structural kind. `python -m benchmarks.sweep` runs all."""

import dataclasses
import json
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.sweep import trial
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.configs import model_types
from benchmarks.sweep.table import END, START
from benchmarks.sweep.trial import Status, try_type
from distq.errors import DistqError
from distq.events import BlockDone
from distq.tracing.wiring import Fold
from tests.ranks import ROOT

KINDS = {
    "sliding window, tied head": "llama",
    "layer norms, biases, fused attention": "gpt2",
    "offset norms, inside a multimodal wrapper": "gemma3",
    "experts with biases, attention sinks": "gpt_oss",
    "latent attention, shared experts, a layer that only long text reaches": "deepseek_v32",
    "experts as separate linears": "dbrx",
    "state space": "mamba2",
    "a head that reads the table directly": "seed_oss",
    "a type that transformers takes for a vision tower": "pixtral",
    "short convolutions, a second config file": "gear",
    "linear attention beside full attention": "qwen3_next",
    "keys shared by return value, per-layer embeddings": "gemma4_text",
    "keys shared through the cache, stacked streams": "gemma3n",
    "state in an object, and weights that a block derives and keeps": "kimi_k3",
    "state in a dictionary, choices that a gradient reaches": "deepseek_v41",
}
SLOW = ("dbrx", "gemma3n", "gear", "deepseek_v41", "gemma4_text", "kimi_k3")


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW)) for kind in KINDS.values()],
)
def test_each_kind_folds_exactly_and_beats_nearest(model_type, tmp_path):
    outcome = try_type(model_type, tmp_path)
    assert outcome.status is Status.PASSED, f"{outcome.reason}\n{outcome.traceback}"
    assert outcome.folds


def test_models_are_told_from_helper_modules():
    found = set(model_types())
    assert found >= {*KINDS.values(), "olmo", "lfm2-vl", "solar_open"}
    assert not found & {"base", "cache", "mla", "ssm", "switch_layers"}


def test_a_wrong_fold_fails(tmp_path, monkeypatch):
    fold_at_random, apply = trial.fold_at_random, Fold.apply

    def with_a_wrong_offset(*arguments):
        # The probe is as wrong as the fold, so only stock mlx-lm can tell.
        monkeypatch.setattr("distq.tracing.wiring.close", lambda *_: True)
        monkeypatch.setattr(
            Fold, "apply", lambda fold, *rest: apply(dataclasses.replace(fold, offset=1.0), *rest)
        )
        return fold_at_random(*arguments)

    monkeypatch.setattr(trial._Trial, "_quantize", lambda self, _: self.source)
    monkeypatch.setattr(trial, "fold_at_random", with_a_wrong_offset)
    outcome = try_type("llama", tmp_path)
    assert outcome.status is Status.FAILED
    assert outcome.reason.startswith("folding: logits move")


def test_a_late_error_fails_the_sweep_and_an_early_one_is_a_refusal(tmp_path, monkeypatch):
    late = iter([True, False, False])

    def stop(settings, cluster, listener):
        if next(late):
            listener(BlockDone(0, {}, "nearest"))
        raise DistqError(f"{settings.model} is | odd.")

    monkeypatch.setattr(trial, "quantize", stop)
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text(f"before\n{START}\n{END}\nafter\n")
    files = ["--write", str(page), "--results", str(results)]

    assert main(["--types", "llama", "gpt2", *files]) == 1
    found = json.loads(results.read_text())["types"]
    assert [one["status"] for one in found] == ["FAILED", "refused"]

    assert main(["--types", "llama", *files]) == 0
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n")
    assert "Types: 2; refused: 2." in text
    assert r"| `gpt2` | refused |  |  | gpt2 is \| odd |" in text


def test_metal_kernels_are_avoided_under_a_gradient_or_the_job_is_refused_early():
    line = [sys.executable, "-m", "benchmarks.sweep", "--metal", "--types"]
    done = subprocess.run(
        [*line, "rwkv7", "qwen3_next", "bitnet"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rwkv, hybrid, fused = done.stdout.splitlines()[:3]
    assert "passed" in rwkv and "wkv7" in rwkv and "passed" in hybrid and "gated_delta" in hybrid
    assert "refused" in fused and "has no gradient" in fused and "--preset fast" in fused


def test_nothing_is_folded_through_a_clamp_that_the_probe_does_not_reach(llama, monkeypatch):
    assert "up→down" in trial.fold_at_random(llama, np.arange(16))[1]
    monkeypatch.setattr("mlx_lm.models.llama.swiglu", lambda gate, up: gate * mx.clip(up, -50, 50))
    assert "up→down" not in trial.fold_at_random(llama, np.arange(16))[1]
