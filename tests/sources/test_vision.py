import json
import sys

import mlx.core as mx
import mlx_lm
import mlx_vlm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.prompt_utils import apply_chat_template

from distq.cluster import Cluster
from distq.settings import QuantizeSettings
from distq.sources.locating import locate_source
from distq.tracing.model import TracedModel
from tests import stock, tiny, vision
from tests.sources.saving import arrays_of, assert_same, release


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("qwen"))


def answers(folder, images):
    """The tower's weights, and for each image the log-probabilities of the answer's first token."""
    model, processor = mlx_vlm.load(str(folder))
    prompt = apply_chat_template(processor, model.config, "What is this?", num_images=1)
    results = [mlx_vlm.generate(model, processor, prompt, [str(i)], max_tokens=1) for i in images]
    tower = {k: a for k, a in tree_flatten(model.parameters()) if "language_model" not in k}
    return tower, [np.array(result.logprobs.astype(mx.float32)) for result in results]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_result_answers_an_image_prompt_as_its_source_does(quantize, tmp_path, family):
    (tmp_path / "source").mkdir()
    source = vision.save_model(tmp_path / "source", family)
    flags = ["--preset", "nearest", "--bits", 8, "--embed-group-size", 32]
    out, report = quantize(source, *flags)
    images = [vision.save_image(tmp_path / f"{seed}.png", seed) for seed in (0, 1)]

    (tower, (first, second)), (kept, (found,)) = answers(source, images), answers(out, images[:1])
    assert_same(kept, tower)
    assert np.abs(found - first).mean() < np.abs(found - second).mean() / 2
    if family != "idefics3":  # which only mlx-vlm knows
        assert stock.kl(source, out, np.arange(24)[None]) < 0.05

    stored = arrays_of(out)
    assert report["size_bytes"] == sum(array.nbytes for array in stored.values())
    files = TracedModel(locate_source(QuantizeSettings(model=str(source))), False, Cluster()).files
    assert files.carried_bytes() == sum(stored[name].nbytes for name in tower)
    assert files.carried_bytes("float32") == 2 * files.carried_bytes()
    assert "image-text-to-text" in (out / "README.md").read_text()


def test_a_type_that_only_mlx_vlm_knows_is_verified_and_gives_its_text_model(
    quantize, distq, text_file, tmp_path
):
    (source := tmp_path / "source").mkdir()
    flags = ["--preset", "nearest", "--bits", 8]
    whole, _ = quantize(vision.save_model(source, "idefics3"), *flags, name="whole")
    text, _ = quantize(source, *flags, "--text-only", name="text")
    assert json.loads((text / "config.json").read_text())["model_type"] == "llama"
    tokens = mx.arange(24)[None]
    expected = mlx_vlm.utils.load_model(whole).language_model(tokens).logits
    assert mx.array_equal(mlx_lm.load(str(text))[0](tokens), expected)
    for out in (whole, text):
        status, said, err = distq("verify", out, "--data", text_file, "--num-samples", 2, "--json")
        assert (status, json.loads(said)["quality"]["kl"] < 0.02) == (0, True), err


def test_without_mlx_vlm_the_job_is_refused_at_once(distq, qwen, text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    status, _, err = distq(*tiny.job(qwen, tmp_path / "out", text_file))
    assert (status, "pip install mlx-vlm" in err) == (1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dropped", "status", "said"),
    [("visual.", 0, "hold no vision weights"), ("visual.merger", 1, "missing vision weights")],
)
def test_a_source_may_lack_its_tower_but_not_part_of_it(
    distq, qwen, text_file, tmp_path, dropped, status, said
):
    arrays = {name: a for name, a in arrays_of(qwen).items() if not name.startswith(dropped)}
    source = release(qwen, tmp_path / "source", {"model.safetensors": arrays})
    found, _, err = distq(*tiny.job(source, tmp_path / "out", text_file), "--preset", "nearest")
    assert (found, said in " ".join(err.split())) == (status, True)
    if status == 0:
        assert "vision_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
