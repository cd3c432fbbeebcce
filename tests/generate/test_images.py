import json
import shutil
import sys

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from PIL import Image

import distq as api
from distq.generate.vision import read_image
from tests import vision
from tests.generate.answers import ask


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("seeing"))


def test_the_answer_is_that_of_mlx_vlm_and_depends_on_the_image(distq, seeing, tmp_path):
    one, other = (vision.save_image(tmp_path / f"{seed}.png", seed) for seed in (0, 1))
    reference, processor = mlx_vlm.load(str(seeing))
    reference.set_dtype(mx.float32)
    prompt = mlx_vlm.apply_chat_template(processor, reference.config, "dame", num_images=1)
    steps = list(mlx_vlm.stream_generate(reference, processor, prompt, [str(one)], max_tokens=8))

    flags = ("generate", "-m", seeing, "-p", "dame", "--max-tokens", 8, "--json", "--image")
    status, out, err = distq(*flags, one)
    assert status == 0, err
    ids = [token["id"] for token in json.loads(out)["tokens"]]
    assert ids == [step.token for step in steps[:8]]

    model, seen = api.load(seeing, vision=True), []
    assert ask(model, "dame", 8, image=other).ids != ids
    assert ask(model, "dame", image=[one, other], json_schema={"const": 12}).text == "12"
    assert ask(model, "dame", 8, image=one, prefill_step_size=8).ids == ids
    stopped = ask(
        model,
        "dame",
        image=one,
        prefill_step_size=8,
        on_progress=lambda n, _: seen.append(n) or n < 8,
    )
    assert seen == [0, 8] and stopped.ending.reason == "cancelled"
    assert len(ask(model, "dame", 2).ids) == 2


def test_brackets_in_a_folders_name_do_not_hide_its_weights(seeing, checkpoint, tmp_path):
    for folder, sees in ((checkpoint, False), (seeing, True)):
        renamed = shutil.copytree(folder, tmp_path / f"[{sees}] model")
        first, second = (ask(api.load(f, vision=sees), "dame", 4).ids for f in (folder, renamed))
        assert first == second


def test_an_image_is_turned_upright_put_on_white_and_only_ever_shrunk(tmp_path):
    file, turned = tmp_path / "image.png", Image.Exif()
    turned[0x0112] = 6
    Image.new("RGBA", (200, 100)).save(file, exif=turned)
    assert read_image(file, 50).size == (25, 50) and read_image(file, 900).size == (100, 200)
    assert read_image(file, 50).getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)).save(file)
    assert read_image(file, 50).getpixel((0, 0)) == (100, 100, 100)


def test_what_cannot_be_seen_is_refused(distq, seeing, llama, tmp_path, monkeypatch):
    image = vision.save_image(tmp_path / "image.png")

    def refusal(model, file, *flags):
        status, out, err = distq("generate", "-m", model, "-p", "dame", "--image", file, *flags)
        assert status in (1, 2) and out == "" and "unexpected" not in err
        return err

    assert "takes no images" in refusal(llama, image)
    assert "cannot be read" in refusal(seeing, seeing / "config.json")
    assert "--draft-model" in refusal(seeing, image, "--draft-model", llama)
    assert "image token" in refusal(seeing, image, "--ignore-chat-template")
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    assert 'pip install ".[vision]"' in refusal(seeing, image)
