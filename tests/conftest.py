import json
import os
import pickle
from contextlib import nullcontext

# Tests run side by side with the ranks that they start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a CPU, MLX builds each fused kernel with g++, which takes longer than a tiny model's whole job.
os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")

from distq import backend

backend.prepare()

import mlx.core as mx  # noqa: E402
import pytest  # noqa: E402
import transformers.models  # noqa: E402
from transformers.utils.import_utils import define_import_structure  # noqa: E402

from distq.cli import main  # noqa: E402
from tests import hub_stand_in, ranks, tiny  # noqa: E402

REAL_MODEL = "openai-community/gpt2"


@pytest.fixture(scope="session", autouse=True)
def quick_starts(tmp_path_factory):
    """See `startup/sitecustomize.py`."""
    models, file = transformers.models.__file__, tmp_path_factory.mktemp("startup") / "models"
    asked = [(os.path.dirname(models), "models"), (models, None)]
    file.write_bytes(pickle.dumps({one: define_import_structure(*one) for one in asked}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTQ_TEST_MODEL_LIST", str(file))
        patch.setenv("PYTHONPATH", str(ranks.ROOT / "tests/startup"), prepend=os.pathsep)
        yield


@pytest.fixture
def fused(monkeypatch):
    """Kernels are fused, as they are for users."""
    monkeypatch.delenv("MLX_DISABLE_COMPILE", raising=False)
    mx.enable_compile()
    yield
    mx.disable_compile()


@pytest.fixture(autouse=True)
def fused_if_slow(request):
    if request.node.get_closest_marker("slow"):
        request.getfixturevalue("fused")


@pytest.fixture(autouse=True)
def on_the_cpu_if_bytewise(request):
    with tiny.on_the_cpu() if request.node.get_closest_marker("bytewise") else nullcontext():
        yield


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(tiny.prose(20_000, seed=0))
    return path


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """A tiny random model of a type. Equal requests share one folder, so leave it unchanged."""
    made = {}

    def make(model_type="llama", **changes):
        key = json.dumps([model_type, changes], sort_keys=True)
        if key not in made:
            made[key] = tiny.save_model(tmp_path_factory.mktemp(model_type), model_type, **changes)
        return made[key]

    return make


@pytest.fixture(scope="session")
def llama(make_model):
    return make_model("llama")


@pytest.fixture
def distq(capsys):
    """Run the command in this process. Returns its status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def quantize(distq, text_file, tmp_path):
    """Quantize with small settings. Returns the output folder and the JSON report."""

    def run(model, *flags, name="out"):
        status, out, err = distq(*tiny.job(model, tmp_path / name, text_file), "--json", *flags)
        assert status == 0, err
        return tmp_path / name, json.loads(out)

    return run


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """The real client talks to a stand-in for the Hub, with a token that may write."""
    with hub_stand_in.serving() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.address)
        files = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        cache = str(tmp_path_factory.mktemp("cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", cache)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "writes")
        yield hub
