import json
import re

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from distq.plan import macs
from distq.settings import parse_size
from tests import tiny
from tests.shapes import SHAPES

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 4096,
    "dtype": "float32",
}
KINDS = {
    "dense": ("llama", {}),
    "sliding window": (
        "llama",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 300},
    ),
    "hybrid": ("lfm2", {"block_dim": 64}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_stock_mlx_lm_holds_is_near_the_estimate_and_within_the_fit(
    distq, make_model, text_file, tmp_path, kind
):
    source = make_model(KINDS[kind][0], **SMALL | KINDS[kind][1])
    job = [*tiny.job(source, tmp_path / "out", text_file), "--preset", "nearest", "--context", 2047]

    _, out, err = distq(*job, "--fit", "8GB", "--dry-run", "--json")
    assert "8 bits fit" in err
    finest, cache = (json.loads(out)[key] for key in ("size_bytes", "cache_bytes"))
    most = parse_size(re.search(r"take up to (.*?) of that", err)[1], "")
    memory = next(k for k in range(1, 10**5) if macs.room_on(1024 * k) > most + 0.8 * finest)
    status, out, err = distq(*job, "--fit", f"{memory}kB", "--json")
    assert status == 0, err

    model, _ = load(str(tmp_path / "out"))
    caches = make_prompt_cache(model)
    list(generate_step(mx.arange(2040) % 300, model, max_tokens=6, prompt_cache=caches))
    held = sum(c.nbytes for c in caches) + sum(
        a.nbytes for _, a in tree_flatten(model.parameters())
    )
    assert 0.9 * (cache + json.loads(out)["size_bytes"]) < held <= macs.room_on(1024 * memory)


@pytest.fixture
def config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-70B"][1]))
    return tmp_path


def test_a_config_alone_is_planned_for_macs_that_are_not_here(distq, config_alone):
    def planned(macs, *flags, model=config_alone):
        status, out, err = distq(
            "quantize", "-m", model, "--dry-run", "--json", "--plan-for", macs, *flags
        )
        assert status == 0 and "Assumed, not measured: an m4-max" in err, err
        return json.loads(out)

    one = planned(
        "M4 Max: 128 GB", "--fit", "64GB", "--context", 32768, model=config_alone / "config.json"
    )
    # Keys and values of 80 blocks, with 8 heads of 128 each, in 16 bits.
    assert one["cache_bytes"] == 32768 * 80 * 2 * 8 * 128 * 2
    assert 0.99 < (one["size_bytes"] + one["cache_bytes"]) / macs.room_on(64 * 2**30) <= 1
    assert {"memory_gb": 64, "context": 32768} in one["fits"]
    two = planned("m4-max:128GB x2, thunderbolt")
    assert len(two["ranks"]) == 2 and two["seconds"] < 0.8 * two["seconds_alone"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--dry-run", "--plan-for", "m4-max:128GB x2"], "one link"),
        (["--dry-run", "--plan-for", "m9:8GB"], "m4-max"),
        (["--dry-run", "--plan-for", "a big one"], "CHIP:MEMORY"),
        (["--plan-for", "m4:16GB"], "Add --dry-run"),
        (["--dry-run", "--fit", "16GB"], "it fits a Mac of 32 GB"),
        (["--fit", "24"], "Write it like"),
    ],
)
def test_what_cannot_be_planned_is_refused(distq, config_alone, flags, said):
    status, _, err = distq("quantize", "-m", config_alone, *flags)
    assert (status, said in err) == (2, True), err
