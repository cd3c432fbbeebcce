"""Save a tiny model again, in the forms in which models are released."""

import json
import shutil

import mlx.core as mx

from distq.cluster import Cluster
from distq.tracing.model import TracedModel


def arrays_of(folder):
    return {k: a for file in folder.glob("*.safetensors") for k, a in mx.load(str(file)).items()}


def release(source, folder, shards, fp8=(), e8m0=(), **config):
    """shards: arrays by file name. fp8: the names of byte arrays to declare as E4M3."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name, arrays in shards.items():
        mx.save_safetensors(str(folder / name), arrays)
        _declare(folder / name, dict.fromkeys(fp8, "F8_E4M3") | dict.fromkeys(e8m0, "F8_E8M0"))
    config = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def opened(folder):
    """folder: a ModelFolder."""
    model = TracedModel(folder, False, Cluster())
    model.fetch()
    return model.files.open()


def assert_same(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].shape == array.shape, name
        error = mx.abs(found[name].astype(mx.float32) - array)
        assert mx.all(error <= tolerance * mx.abs(array).max()), name


def _declare(file, types):
    """MLX has no FP8 type to save."""
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    for name, dtype in types.items():
        header[name]["dtype"] = dtype
    encoded = json.dumps(header).encode()
    file.write_bytes(len(encoded).to_bytes(8, "little") + encoded + content[end:])
