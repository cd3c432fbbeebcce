"""Of several sets of weights in a folder, the one that transformers loads is read."""

import json

import pytest
from huggingface_hub import snapshot_download

from distq.errors import DistqError
from distq.sources.locating import locate
from tests import tiny
from tests.sources.saving import arrays_of, assert_same, opened, release

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def two_sets(llama, tmp_path):
    """The source's own weights under one name, and others in a shard that an index lists."""

    def make(name, **config):
        arrays = arrays_of(llama)
        stale = {key: 2 * array for key, array in arrays.items()}
        folder = release(llama, tmp_path / "m", {name: arrays, SHARD: stale}, **config)
        index = {"weight_map": dict.fromkeys(stale, SHARD)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    return make


@pytest.mark.parametrize(
    ("name", "config"),
    [("model.safetensors", {}), ("ema.safetensors", {"transformers_weights": "ema.safetensors"})],
)
def test_a_single_or_a_named_file_holds_over_an_index(two_sets, llama, stand_in, name, config):
    folder = two_sets(name, **config)
    assert_same(opened(locate(str(folder))), arrays_of(llama))
    stand_in.repositories["lab/tiny"] = {"private": False, "files": tiny.contents(folder)}
    snapshot_download("lab/tiny", allow_patterns=[SHARD])  # as another tool leaves the cache
    assert_same(opened(locate("lab/tiny")), arrays_of(llama))


def test_a_pickle_that_transformers_would_prefer_is_not_passed_over(llama, tmp_path):
    folder = release(llama, tmp_path / "m", {"weights.safetensors": arrays_of(llama)})
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(DistqError, match=r"would load pytorch_model\.bin"):
        opened(locate(str(folder)))


@pytest.mark.parametrize("name", ["../model.safetensors", "absent.safetensors", "a.bin"])
def test_a_wrong_name_in_the_config_is_refused(two_sets, name):
    with pytest.raises(DistqError, match="transformers_weights"):
        opened(locate(str(two_sets("model.safetensors", transformers_weights=name))))
