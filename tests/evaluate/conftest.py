import json
import shutil

import mlx.core as mx
import pytest

from distq.checkpoint.places import log_file
from distq.cli import main
from tests import tiny


@pytest.fixture(scope="session")
def other_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.txt"
    path.write_text(tiny.prose(3000, seed=5))
    return path


@pytest.fixture(scope="session")
def deep(make_model):
    return make_model("llama", num_hidden_layers=4)


@pytest.fixture(scope="session")
def sound(deep, text_file, tmp_path_factory):
    """A 6-bit checkpoint of `deep`, but for one layer. Tests share it, so leave it unchanged."""
    out = tmp_path_factory.mktemp("sound") / "out"
    flags = ["--preset", "nearest", "--bits", 6, "--layer-bits", "*.1.mlp.up_proj=8"]
    assert main([*map(str, tiny.job(deep, out, text_file)), *map(str, flags)]) == 0
    return out


@pytest.fixture
def altered(tmp_path):
    """A copy of a checkpoint in which one array has been through a function."""

    def alter(checkpoint, array, change, name="altered"):
        copy = shutil.copytree(checkpoint, tmp_path / name)
        if log_file(checkpoint).exists():  # it holds the source's path
            shutil.copy(log_file(checkpoint), log_file(copy))
        arrays = mx.load(str(checkpoint / "model.safetensors"))
        arrays[array] = change(arrays[array])
        mx.save_safetensors(str(copy / "model.safetensors"), arrays, {"format": "mlx"})
        return copy

    return alter


@pytest.fixture
def small(other_text):
    return ["--data", other_text, "--num-samples", 5, "--sequence-length", 40, "--max-tokens", 0]


@pytest.fixture
def verify(distq, small):
    """Verify on a little text. Returns the status, the JSON document and what was said."""

    def run(*arguments):
        status, out, err = distq("verify", *small, "--json", *arguments)
        return status, out and json.loads(out, parse_constant=pytest.fail), err

    return run
