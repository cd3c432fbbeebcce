"""Write a tiny random model of a type, as a folder that stock mlx-lm loads."""

import functools
import json
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from benchmarks.sweep.configs import module_of, tiny_config
from tests import tiny

_OUTLIER_GAIN = 5
_NARROWEST_WITH_OUTLIERS = 64


def save_source(folder: Path, model_type: str) -> Path:
    module = module_of(model_type)
    mx.random.seed(0)  # some parameters start from random values
    model = module.Model(module.ModelArgs.from_dict(tiny_config(model_type)))
    owners = {path: type(owner).__name__ for path, owner in model.named_modules()}
    random = np.random.default_rng(1)
    weights = {}
    for name, start in tree_flatten(model.parameters()):
        if mx.issubdtype(start.dtype, mx.floating):
            values = _values(name, owners.get(name.rpartition(".")[0], ""), start, random)
            weights[name] = mx.array(values, mx.bfloat16)
        elif mx.issubdtype(start.dtype, mx.unsignedinteger):  # packed codes
            weights[name] = mx.array(random.integers(0, 2**32, start.shape)).astype(start.dtype)
        else:
            weights[name] = start

    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config = tiny_config(model_type) | {"torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    for name in config.get("configuration_files", ()):
        (folder / name).write_text("{}")
    for name, content in _tokenizer_files().items():
        (folder / name).write_bytes(content)
    return folder


def _values(name: str, owner: str, start: mx.array, random: np.random.Generator) -> np.ndarray:
    """owner: the class of the module that holds the parameter. start: its initial value."""
    noise, last = random.normal(size=start.shape), name.rpartition(".")[2]
    if last in ("scales", "biases"):  # of codes from 0 to 3
        return np.full(start.shape, 0.08 if last == "scales" else -0.12)
    if last.startswith("quant_"):  # the step of activations that are rounded to 8 bits
        return np.full(start.shape, 0.05)
    if last == "dt_bias":
        return 0.3 * noise - 2  # short steps, so that a state outlives a few tokens
    if last.endswith("bias"):
        return 0.1 * noise
    if last == "weight" and (start.ndim == 1 or "Norm" in owner):
        gains = 0.7 * np.exp(0.3 * noise)
        # Outliers in queries and keys would only saturate the attention.
        if start.shape[-1] >= _NARROWEST_WITH_OUTLIERS and not name.endswith(
            ("q_norm.weight", "k_norm.weight")
        ):
            gains[..., random.choice(start.shape[-1], start.shape[-1] // 32)] *= _OUTLIER_GAIN
        return gains
    if last == "weight" and "Conv" in owner:
        return noise / np.sqrt(start[0].size)
    initial = np.array(start.astype(mx.float32))
    if start.ndim > 1 and (last == "weight" or not initial.any()):
        return noise / np.sqrt(start.shape[-1])
    if not initial.any():
        return 0.3 * noise
    return initial * np.exp(0.1 * noise)  # decays, gains and the like stay near their start


@functools.cache
def _tokenizer_files() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_tokenizer(Path(folder), chat=True)  # muse_spark loads only with a template
        return tiny.contents(Path(folder))
