"""What only a Mac would show, with stand-ins for what it reports."""

import importlib
import os
import types
from itertools import chain

import mlx.core as mx
import numpy as np
import pytest

from distq import backend
from distq.backend import device
from distq.sources import exceptions
from distq.tracing import hooks


@pytest.mark.parametrize("name", ["Apple M4 Max", "Apple Paravirtual device"])
def test_metal_is_set_up_before_it_starts_and_a_virtual_gpu_is_avoided(monkeypatch, name):
    chosen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": name})
    monkeypatch.setattr(mx, "set_default_device", chosen.append)
    said = backend.prepare.__wrapped__()
    assert os.environ == {"AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1"}
    assert (bool(said), chosen) == ((True, [mx.cpu]) if "virtual" in name else (False, []))


@pytest.mark.parametrize("counted", [0, 0.5, 1])
def test_a_gpus_buffers_count_once_whatever_share_the_system_counts(monkeypatch, counted):
    state = types.SimpleNamespace(rss=400, buffers=0)
    monkeypatch.setattr(device, "has_only_a_cpu", lambda: False)
    monkeypatch.setattr(device, "_without_buffers", 0)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: state)
    monkeypatch.setattr(mx, "get_active_memory", lambda: state.buffers)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)
    assert device.resident_bytes() == 400
    state.rss, state.buffers = 400 + int(counted * 1000), 1000
    assert device.resident_bytes() == 1400


def test_the_file_cache_of_macos_counts_as_free(monkeypatch, tmp_path):
    (tmp_path / "sysctl").write_text("#!/bin/sh\necho 16384; echo 1000; echo 499000")
    (tmp_path / "sysctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    host = types.SimpleNamespace(total=2**40, available=10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr(mx, "device_info", dict)
    monkeypatch.setattr(device, "resident_bytes", lambda: 0)
    assert device.free_per_rank() == 16384 * 500_000


@pytest.mark.parametrize("mask", [None, "causal", mx.tri(6, 6, 1, dtype=mx.bool_), mx.eye(6)])
def test_attention_with_sinks_has_its_gradient_without_the_fused_kernel(monkeypatch, mask):
    mx.random.seed(0)
    given = [mx.random.normal(s) for s in ((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8), (4,))]

    def attend(q, k, v, sinks):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask, sinks=sinks)

    with mx.stream(mx.cpu):
        expected = mx.vjp(attend, given, given[:1])
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", None)
    with hooks.with_plain_attention_for_sinks():
        found = mx.vjp(attend, given, given[:1])
    for ours, theirs in zip(chain(*found), chain(*expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(("module", "name"), exceptions.ROUNDINGS)
def test_a_gradient_passes_through_a_models_own_rounding(module, name):
    owner, x = importlib.import_module(module), mx.linspace(-2, 3, 32)
    with hooks.with_gradients_through_roundings():
        total, slope = mx.value_and_grad(lambda x: getattr(owner, name)(x, block_size=32).sum())(x)
    assert total == getattr(owner, name)(x, block_size=32).sum() and slope.tolist() == [1] * 32
