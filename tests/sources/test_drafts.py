import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from distq.checkpoint import contract
from distq.sources.drafts import is_draft
from tests import stock


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mtp.fc.weight", True),
        ("model.mtp_layers.0.norm.weight", True),
        ("model.layers.61.eh_proj.weight", True),
        ("model.layers.60.self_attn.k_norm.weight", False),
        ("vision_tower.encoder.layers.70.mlp.weight", False),
    ],
)
def test_draft_heads_are_known_by_name_or_by_lying_past_the_last_block(name, expected):
    assert is_draft(name, 61) is expected


def test_a_draft_head_is_kept_beside_the_shards_and_fixes_the_basis(quantize, make_model, tmp_path):
    source = shutil.copytree(make_model("mimo", spiky=True), tmp_path / "source")
    arrays = mx.load(str(source / "model.safetensors"))
    head = {"model.mtp_layers.0.input_proj.weight": mx.ones((4, 8))}
    mx.eval(arrays)
    mx.save_safetensors(str(source / "model.safetensors"), arrays | head)
    out, _ = quantize(source, "--rotation")
    kept = mx.load(str(out / "mtp.safetensors"))
    assert kept.keys() == head.keys() and all(mx.array_equal(kept[n], head[n]) for n in head)
    assert "mtp" not in (out / "model.safetensors.index.json").read_text()
    assert (
        not contract.violations(out)
        and json.loads((out / "distq.json").read_text())["basis"] is None
    )
    assert stock.kl(source, out, np.arange(32)[None]) < 0.5
