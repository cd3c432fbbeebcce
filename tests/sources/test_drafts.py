import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from distq.checkpoint import contract
from distq.sources.drafts import is_draft
from tests import stock, tiny
from tests.sources.saving import arrays_of, assert_same, release

HEAD = {"model.mtp_layers.0.input_proj.weight": mx.ones((4, 8))}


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


@pytest.fixture
def source(make_model, tmp_path):
    plain = make_model("mimo", spiky=True)
    return release(plain, tmp_path / "source", {"model.safetensors": arrays_of(plain) | HEAD})


def test_a_draft_head_gets_a_folder_of_its_own_and_fixes_the_basis(quantize, source, tmp_path):
    out, _ = quantize(source, "--rotation")
    assert_same(arrays_of(tmp_path / "out-MTP"), HEAD)
    assert [file.name for file in out.rglob("*.safetensors")] == ["model.safetensors"]
    assert json.loads((out / "distq.json").read_text())["basis"] is None
    assert stock.kl(source, out, np.arange(32)[None]) < 0.5
    shutil.copy(tmp_path / "out-MTP/model.safetensors", out / "mtp.safetensors")
    assert "mtp.safetensors" in contract.violations(out)[0]


def test_it_gets_a_repository_of_its_own_and_only_if_it_is_whole(
    distq, source, text_file, tmp_path, stand_in
):
    job = [*tiny.job(source, tmp_path / "out", text_file), "--preset", "nearest"]
    assert distq(*job)[0] == 0
    whole = (file := tmp_path / "out-MTP/model.safetensors").read_bytes()
    file.write_bytes(whole[:-4] + bytes(4))
    status, _, err = distq(*job, "--upload-repo", "lab/a")
    assert (status, "damaged" in err, stand_in.repositories) == (1, True, {})

    status, _, err = distq(*job, "--upload-repo", "lab/a", "--overwrite")
    assert (status, "already holds the result" in err) == (0, True)
    there = stand_in.repositories["lab/a-MTP"]
    assert there["private"] and there["files"]["model.safetensors"] == whole


def test_a_folder_of_the_users_is_not_taken_for_it(distq, source, llama, text_file, tmp_path):
    theirs = shutil.copytree(llama, tmp_path / "out-MTP")
    job = [*tiny.job(source, tmp_path / "out", text_file), "--preset", "nearest", "--overwrite"]
    status, _, err = distq(*job)
    assert (status, "Move that away" in " ".join(err.split())) == (1, True)
    assert tiny.contents(theirs) == tiny.contents(llama)


def test_mlx_vlm_loads_the_draft_head_of_a_type_that_it_knows(quantize, tmp_path, monkeypatch):
    from mlx_vlm.speculative.drafters import load_drafter

    sizes = {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
    sizes |= {"full_attention_interval": 2, "mtp_num_hidden_layers": 1}
    monkeypatch.setitem(tiny.CONFIGS, "qwen3_5", tiny.CONFIGS["llama"] | sizes)
    (plain := tmp_path / "plain").mkdir()
    arrays = arrays_of(tiny.save_model(plain, "qwen3_5"))
    arrays = {name.removeprefix("language_model."): a for name, a in arrays.items()}
    head = {
        n.replace("model.layers.1", "mtp.layers.0"): a for n, a in arrays.items() if "s.1." in n
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"mtp.{name}.weight": mx.zeros(128, mx.bfloat16) for name in norms}
    head["mtp.fc.weight"] = mx.ones((128, 256), mx.bfloat16)
    source = release(plain, tmp_path / "source", {"model.safetensors": arrays | head})

    quantize(source, "--preset", "nearest")
    drafter, kind = load_drafter(str(tmp_path / "out-MTP"))
    assert kind == "mtp" and mx.all(drafter.fc.weight == 1) and mx.all(drafter.norm.weight == 1)
