"""What was scored is what will run: in the checkpoint's own float types."""

import json

import mlx.core as mx
import numpy as np
import pytest

from distq.backend import compute
from distq.tracing.streams import Stream
from distq.tracing.trees import hidden
from tests import stock, tiny
from tests.sources.saving import arrays_of, release

WRITERS = ("embed_tokens.weight", "o_proj.weight", "down_proj.weight")


@pytest.mark.parametrize("flags", [["--awq"], ["--preset", "best", "--tesseraq-steps", 2]])
def test_what_the_source_keeps_in_float32_stays_so(quantize, make_model, tmp_path, flags):
    plain = make_model("mixtral", num_hidden_layers=1)
    arrays, block = arrays_of(plain), "model.layers.0"
    wide = ["model.norm", f"{block}.input_layernorm", f"{block}.block_sparse_moe.gate"]
    wide = {f"{path}.weight": arrays[f"{path}.weight"].astype(mx.float32) * 1.001 for path in wide}
    source = release(plain, tmp_path / "m", {"model.safetensors": arrays | wide})
    out, report = quantize(source, *flags, "--anneal-steps", 0, "--target-bits", 6)
    stored = arrays_of(out)
    assert all(mx.array_equal(stored[name], array) for name, array in wide.items())
    assert {name for name, array in stored.items() if array.dtype == mx.float32} == wide.keys()
    assert report["dtype"] == "bfloat16" and report["bits_per_weight"] <= 6


@pytest.fixture
def loud(llama, tmp_path):
    """Its weights fit float16, and its hidden state does not."""
    arrays = {n: a * 2**15 if n.endswith(WRITERS) else a for n, a in arrays_of(llama).items()}
    return release(llama, tmp_path / "loud", {"model.safetensors": arrays})


def test_an_overflow_stops_the_job_at_its_block_and_the_remedy_works(
    distq, loud, text_file, tmp_path
):
    job = tiny.job(loud, tmp_path / "out", text_file)
    status, _, err = distq(*job, "--dtype", "float16")
    assert (status, "Block 0 overflows float16" in err) == (1, True), err
    assert distq(*job, "--dtype", "bfloat16", "--restart")[0] == 0


@pytest.mark.parametrize("steps", [0, 2])
def test_an_overflow_that_only_longer_text_shows_ruins_both_verdicts(
    distq, loud, text_file, tmp_path, monkeypatch, steps
):
    monkeypatch.setattr("distq.tracing.wiring._require_room", lambda *_: None)
    out, small = tmp_path / "out", ["--data", text_file, "--num-samples", 2, "--max-tokens", 0]
    job = [*tiny.job(loud, out, text_file), "--dtype", "float16", "--distill-steps", steps]
    for command in (job, ["verify", out, *small]):
        status, said, _ = distq(*command, "--json")
        found = json.loads(said)
        assert (status, found["quality"]["verdict"]) == (3, "ruined")
        assert any("--dtype bfloat16" in failure for failure in found["failures"])
    assert "| verdict | ruined |" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    "model", [pytest.param("llama", marks=pytest.mark.slow), "mixtral", "loud"]
)
def test_passes_in_16_bits_lose_no_more_even_beyond_float16s_range(
    quantize, make_model, loud, monkeypatch, model
):
    source, seen, put = loud if model == "loud" else make_model(model), set(), Stream.keep

    def noted(stream, state, batch, *rest):
        if stream.exact is not None and len(stream.tokens) > 1:
            seen.add((batch[0] in stream.exact, hidden(state).dtype))
        put(stream, state, batch, *rest)

    flags = ["--preset", "balanced", "--bits", 3, "--num-samples", 16, "--anneal-steps", 2]
    monkeypatch.setattr(compute, "dtype_for", lambda *_: "float32")
    wide = quantize(source, *flags, name="wide")[0]
    monkeypatch.setattr(compute, "dtype_for", lambda *_: "bfloat16")
    monkeypatch.setattr(Stream, "keep", noted)
    narrow, windows = quantize(source, *flags)[0], np.arange(384).reshape(12, 32)
    assert seen == {(False, mx.bfloat16), (True, mx.float32)}
    assert stock.kl(source, narrow, windows) < 1.15 * stock.kl(source, wide, windows)
