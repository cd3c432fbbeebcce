import mlx.core as mx
import pytest

from tests import ranks, tiny
from tests.cluster import metal_rules


@pytest.mark.parametrize(
    "model",
    [
        {"tie_word_embeddings": True},
        pytest.param({"model_type": "mixtral", "spiky": True}, marks=pytest.mark.slow),
    ],
)
def test_a_whole_job_obeys_the_rules(make_model, text_file, tmp_path, model):
    code = (
        "import sys, distq.backend, distq.cli; distq.backend.prepare()\n"
        "from tests.cluster.metal_rules import enforce\n"
        "calls = enforce(); status = distq.cli.main(); print(*set(calls)); sys.exit(status)"
    )
    job = tiny.job(make_model(**model), tmp_path / "out", text_file)
    flags = ["--preset", "best", "--tesseraq-steps", 2, "--distill-steps", 2, "--target-bits", 3.5]
    flags += ["--awq"]
    result = ranks.run(2, "-c", code, *job, *flags, "--rotation")
    assert result.returncode == 0, result.stderr
    assert {"all_sum", "all_gather", "cholesky", "tri_inv"} <= set(result.stdout.split())


@pytest.mark.parametrize(
    "breach",
    [
        lambda ready: mx.distributed.all_sum(ready),
        lambda ready: mx.distributed.all_sum(ready + 1, stream=mx.cpu),
        lambda ready: mx.linalg.cholesky(ready),
        lambda ready: ready.astype(getattr(mx, "float" + "64")).astype(mx.float32),
        lambda ready: ready.astype(mx.float64, stream=mx.cpu) + 1,
        lambda ready: mx.zeros(2, mx.float64),
    ],
)
def test_each_breach_is_caught(monkeypatch, breach):
    ready = mx.eye(2)
    mx.eval(ready)
    metal_rules.enforce(monkeypatch.setattr)
    mx.distributed.all_sum(ready, stream=mx.cpu)
    with pytest.raises(metal_rules.BrokenRule):
        breach(ready)
