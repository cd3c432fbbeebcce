import json
import os
import pty
import re
import subprocess
import sys

import mlx.core as mx
import pytest

from tests import ranks, tiny


@pytest.mark.bytewise
@pytest.mark.parametrize(
    "several",
    [(3, ["--shares", "1,3,2"]), pytest.param((2, ["--backend", "ring"]), marks=pytest.mark.slow)],
)
def test_every_sum_of_several_ranks_is_that_of_one(llama, text_file, tmp_path, several):
    """Neither count divides the windows, and a rank may have no window of a batch."""
    flags = ["--preset", "best", "--tesseraq-steps", 2, "--distill-steps", 1, "--batch-size", 3]
    flags += ["--awq", "--target-bits", 3.5, "--anneal-steps", 2, "--parallel", "data", "--json"]
    sums, shards = tmp_path / "sums.safetensors", set()
    for count, others in ((1, []), several):
        job = tiny.job(llama, tmp_path / str(count), text_file)
        result = ranks.run(count, "-m", "tests.cluster.observed_job", sums, *job, *flags, *others)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["ranks"] == count
        shards.add((tmp_path / str(count) / "model.safetensors").read_bytes())
    assert len(shards) == 1
    kinds = {key.split()[2].partition(":")[0] for key in mx.load(str(sums))}
    assert kinds >= {"hessian0", "input_drift", "output_cross", "slope", "loss", "stretch", "gain"}


def test_a_coarse_sum_keeps_16_bits_of_each_array_and_never_overflows_or_hides_nan():
    code = """
import numpy as np, distq.backend, distq.cli; distq.backend.prepare()
import mlx.core as mx
cluster = distq.cli._join(60)
random = np.random.default_rng(0).normal(size=(3, 999)).astype(np.float32)
terms = {"small": 1e-20 * random, "large": 1e20 * random, "nil": 0 * random}
terms["even"] = np.ones((3, 4), np.float32)
mine = {name: mx.array(rows[cluster.rank]) for name, rows in terms.items()}
mine |= {"one rank's": mx.array([2.0]), "bad": mx.array([1, mx.nan])} if cluster.rank == 1 else {}
sums = cluster.all_sum_coarsely([mine])
for name, rows in terms.items():
    assert np.abs(np.array(sums[name]) - rows.sum(0)).max() <= 2e-4 * np.abs(rows).max(), name
assert abs(sums["one rank's"].item() - 2) < 1e-3 and mx.isnan(sums["bad"][1])
assert len(set(cluster.all_gather(np.array(sums["large"]).tobytes()))) == 1
print("checked"); cluster.leave()
"""
    result = ranks.run(3, "-c", code)
    assert (result.returncode, result.stdout.count("checked")) == (0, 3), result.stderr


def test_more_ranks_than_windows(llama, text_file, tmp_path):
    job = tiny.job(llama, tmp_path / "out", text_file)
    result = ranks.distq(4, *job, "--num-samples", 1, "--tesseraq-steps", 2, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["calibration"]["windows"] == 1


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--bits", 7], 2, "--bits 7"),
        (["--num-samples", 5000], 1, "Too little text"),
        (["--backend", "jaccl"], 1, "jaccl needs"),
    ],
)
def test_bad_input_is_reported_once(llama, text_file, tmp_path, flags, status, said):
    result = ranks.distq(2, *tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert result.returncode == status
    assert result.stderr.count(said) == 1 and "Traceback" not in result.stderr


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_ranks_that_cannot_join_do_not_run_alone(llama, text_file, tmp_path, variable):
    line = [sys.executable, "-m", "distq", *map(str, tiny.job(llama, tmp_path / "o", text_file))]
    result = subprocess.run(line, env=os.environ | {variable: "2"}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Use the mpirun" in result.stderr
    assert not (tmp_path / "o").exists()


def test_bars_are_drawn_only_when_mpirun_itself_has_a_terminal(llama, text_file, tmp_path):
    piped = ranks.distq(2, *tiny.job(llama, tmp_path / "piped", text_file))
    assert "Verdict" in piped.stdout
    assert "\x1b" not in piped.stdout + piped.stderr

    screen, terminal = pty.openpty()
    line = ranks.line(2, "-m", "distq", *tiny.job(llama, tmp_path / "shown", text_file))
    environment = os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(
        line, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal, env=environment
    ):
        os.close(terminal)
        while b"Verdict" not in shown:
            shown += (chunk := os.read(screen, 4096))
            assert chunk
    os.close(screen)
    # mpirun holds back a line until it ends, and a hidden cursor would stay so after Ctrl-C.
    assert re.search(r"Blocks[^\r\n]*━[^\r\n]*\r*\n", shown.decode(errors="ignore"))
    assert b"\x1b[?25h" in shown.partition(b"Block  0")[0]


def test_small_ranks_sit_out_the_job_or_its_distillation(quantize, llama, text_file, tmp_path):
    flags = ["--distill-steps", 2, "--bits", 2, "--backend", "ring"]
    code = (
        "import os, sys, dataclasses, distq.backend, distq.cli; distq.backend.prepare()\n"
        "from distq.plan.training import _Sizes; sizes = _Sizes.of\n"
        "_Sizes.of = lambda *given: dataclasses.replace(sizes(*given), least=4 * 10**9)\n"
        "from distq.cluster import transport; connect = transport.connect_other\n"
        "def told(*given): group = connect(*given); print('ring of', group.size()); return group\n"
        "transport.connect_other = told\n"
        "limit = ['8GB', '50MB', '2GB', '8GB'][int(os.environ['OMPI_COMM_WORLD_RANK'])]\n"
        "sys.exit(distq.cli.main([*sys.argv[1:], '--max-memory', limit]))"
    )
    result = ranks.run(4, "-c", code, *tiny.job(llama, tmp_path / "some", text_file), *flags)
    assert result.returncode == 0, result.stderr
    assert re.search("Rank 1 on .* sits this job out", result.stderr)
    assert result.stdout.count("ring of 3") == 3
    assert "Rank 2 sits training out" in result.stderr
    kl = json.loads((tmp_path / "some/distq.json").read_text())["report"]["quality"]["kl"]
    assert kl == pytest.approx(quantize(llama, *flags)[1]["quality"]["kl"], rel=0.1)


def test_distillation_is_a_pipeline_over_the_ranks_and_is_resumed(
    quantize, make_model, text_file, tmp_path
):
    source = make_model(num_hidden_layers=4)
    # Eight windows are then held out. On two, a gain cannot be told from its noise.
    flags = ["--distill-steps", 6, "--bits", 2, "--preset", "nearest", "--num-samples", 64]
    job = [*tiny.job(source, tmp_path / "spread", text_file), *flags, "--parallel", "blocks"]
    assert ranks.run(2, "-m", "tests.cluster.far_job", "training-course", *job).returncode
    result = ranks.distq(2, *job, "--json")
    assert result.returncode == 0, result.stderr
    assert re.search("Rank 1 on .* trains blocks . to 3", result.stderr)
    assert "and 288 tokens" in result.stderr and re.search("# +kept", result.stderr)
    alone = quantize(source, *flags)[1]["quality"]["kl"]
    assert json.loads(result.stdout)["quality"]["kl"] == pytest.approx(alone, rel=0.02)
