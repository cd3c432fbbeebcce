import mlx_lm
import pytest

import distq


@pytest.fixture(scope="session")
def source(make_model):
    return make_model(dtype="float32", chat=True, max_position_embeddings=640)


@pytest.fixture(scope="session")
def checkpoint(source, tmp_path_factory):
    """Close enough to its source for either to draft for the other, with some rejections."""
    out = tmp_path_factory.mktemp("generate") / "out"
    mlx_lm.convert(str(source), str(out), quantize=True, q_bits=5)
    return out


@pytest.fixture
def model(checkpoint, source):
    return distq.load(checkpoint, draft_model=source)
