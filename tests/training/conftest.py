import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert
from tokenizers import Tokenizer

from tests import stock, tiny


@pytest.fixture(autouse=True)
def a_second_a_step():
    with tiny.steps_for_seconds():
        yield


@pytest.fixture(scope="session")
def plainly(make_model, tmp_path_factory):
    """A source, and what `mlx_lm.convert` makes of it at 2 bits."""

    def make(model_type="llama", predicate=None, **changes):
        source, folder = make_model(model_type, **changes), tmp_path_factory.mktemp("plain") / "q2"
        convert(str(source), str(folder), quantize=True, q_bits=2, quant_predicate=predicate)
        return source, folder

    return make


@pytest.fixture(scope="session")
def converted(plainly):
    """The same in another basis, as AWQ leaves it. So it is trained, and never rounded again."""

    def make(*arguments, **changes):
        source, folder = plainly(*arguments, **changes)
        stored = arrays(folder)
        stored["model.layers.0.input_layernorm.weight"] *= 2
        for name in (f"{layer}_proj.{leaf}" for layer in "qkv" for leaf in ("scales", "biases")):
            stored[f"model.layers.0.self_attn.{name}"] /= 2
        mx.eval(stored)
        mx.save_safetensors(str(folder / "model.safetensors"), stored, {"format": "mlx"})
        return source, folder

    return make


def job(source, checkpoint, text, seconds):
    return [
        *("improve", checkpoint, "--source", source, "--data", text),
        *("--sequence-length", 32, "--time", f"{seconds}s"),
    ]


def fresh_kl(source, checkpoint):
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(tiny.prose(2000, 9)).ids
    return stock.kl(source, checkpoint, np.array(tokens[:1024]).reshape(-1, 32))


def arrays(folder):
    return mx.load(str(folder / "model.safetensors"))
