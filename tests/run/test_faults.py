"""Real faults under real mpirun. Set DISTQ_ALL_MOMENTS=1 to kill at all twenty moments."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from distq.checkpoint import places
from tests import ranks, tiny

pytestmark = pytest.mark.bytewise
FLAGS = ("--tesseraq-steps", 2, "--sensitivity", "--num-samples", 5, "--overwrite")
FINAL_WRITE = ["after write_small_files#1", "after _swap#1", "_swap#1", "after unlink#1"]
MOMENTS = [*FINAL_WRITE, *range(16)] if os.getenv("DISTQ_ALL_MOMENTS") else [FINAL_WRITE[1], 0]


def faulty(count, fault, rank, moment, job):
    return ranks.run(count, "-m", "tests.run.faulty_job", fault, rank, moment, *job)


@pytest.fixture(scope="module")
def undisturbed(llama, text_file, tmp_path_factory):
    """An older model, the job's result over it, and the moments that each rank passes."""
    out = shutil.copytree(llama, tmp_path_factory.mktemp("undisturbed") / "out")
    with tiny.on_the_cpu():
        result = faulty(2, "count", "all", f"{out}-", [*tiny.job(llama, out, text_file), *FLAGS])
    assert result.returncode == 0, result.stderr
    moments = [json.loads(out.with_name(f"out-{rank}").read_text()) for rank in (0, 1)]
    return tiny.contents(llama), tiny.contents(out), moments


@pytest.fixture
def job(llama, text_file, tmp_path):
    return [*tiny.job(llama, tmp_path / "out", text_file), *FLAGS, "--timeout", 60]


def blocks_worked_on(result):
    return len(re.findall(r"Block +\d+  held-out", result.stderr))


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.xdist_group("undisturbed")  # so that one worker alone makes it
def test_sigkill_then_the_same_command(undisturbed, job, llama, tmp_path, moment):
    old, new, moments = undisturbed
    rank = 0
    if isinstance(moment, int):
        rank = (moment + 1) % 2
        moment = random.Random(moment).randrange(len(moments[rank]))
    out = shutil.copytree(llama, tmp_path / "out")

    killed = faulty(2, "kill", rank, moment, job)
    assert killed.returncode != 0
    assert re.search(rf"rank {rank} on \S+ died.* It was at: \w+", killed.stderr), killed.stderr
    assert not ranks.survivors(tmp_path)
    assert tiny.contents(out) in (old, new)

    resumed = ranks.distq(2, *job)
    assert resumed.returncode == 0, resumed.stderr
    assert tiny.contents(out) == new
    # A block is announced once it is journaled, so none that was announced is redone.
    assert blocks_worked_on(killed) + blocks_worked_on(resumed) <= 2
    assert not places.work_folder(out).exists()


@pytest.mark.parametrize(
    ("fault", "rank", "said"),
    [
        ("stop", 1, r"rank 1 on \S+ has been silent.* Blocks, 1 of 2 done"),
        pytest.param(
            "stop",
            0,
            r"rank 0 on \S+ has been silent.* Blocks, 1 of 2 done",
            marks=pytest.mark.slow,
        ),
        ("raise", 1, r"(?s)rank 1 on \S+, at Blocks, 1 of 2 done.*ZeroDivisionError"),
    ],
)
def test_a_fault_ends_the_job_and_another_rank_count_resumes(
    distq, job, tmp_path, fault, rank, said
):
    result = faulty(2, fault, rank, "calibrate#2", [*job, "--timeout", 10])
    assert ranks.seconds_since_fault(result.stderr) < 10
    assert result.returncode != 0
    assert len(re.findall(said, result.stderr)) == 1, result.stderr
    assert not ranks.survivors(tmp_path)
    assert not (tmp_path / "out").exists()

    status, _, err = distq(*job)
    assert (status, "Block  0  from the journal" in err) == (0, True)


def test_a_slow_rank_is_left_alone(job):
    result = faulty(2, "dawdle", 0, "calibrate#1", [*job, "--timeout", 5])
    assert (result.returncode, "fault at" in result.stderr) == (0, True), result.stderr


@pytest.mark.xdist_group("undisturbed")
def test_a_rank_whose_block_differs_is_named_and_overruled(undisturbed, job, tmp_path):
    result = faulty(2, "diverge", 1, "calibrate#1", job)
    assert re.search(r"rank 1 on \S+ got another result for block-0", result.stderr)
    assert tiny.contents(tmp_path / "out") == undisturbed[1]


def test_a_rank_that_never_joins_ends_the_job(job):
    code = "import os, sys, time, distq.cli\n"
    code += "time.sleep(600 * int(os.environ['OMPI_COMM_WORLD_RANK'])); sys.exit(distq.cli.main())"
    result = ranks.run(2, "-c", code, *job, "--timeout", 5)
    assert result.returncode != 0
    assert "waiting for the other ranks to join" in result.stderr


def test_a_ring_waits_for_a_late_rank_but_not_for_ever():
    code = (
        "import time, distq.backend; distq.backend.prepare()\n"
        "import mlx.core as mx, distq.cluster\n"
        "cluster = distq.cluster.join(timeout=10); gather = cluster.all_gather\n"
        "cluster.all_gather = lambda v: (gather(v), time.sleep(cluster.rank == 0))[0]\n"
        "cluster.use_backend('ring'); cluster.all_gather = gather\n"
        "print(cluster.all_sum([{'one': mx.ones(1)}])['one'].item(), flush=True)\n"
        "distq.cluster.transport.connect_other = lambda *_: time.sleep(600)\n"
        "cluster.use_backend('ring')"
    )
    result = ranks.run(2, "-c", code)
    assert result.stdout.count("2.0") == 2 and result.returncode != 0
    assert "waiting for the other ranks to join" in result.stderr


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_to_the_launcher_stops_all_ranks(job, tmp_path, signal_number):
    line = [sys.executable, "-m", "distq", "launch", "-n", 2, *job[1:], "--tesseraq-steps", 10**6]
    with subprocess.Popen(list(map(str, line)), stderr=subprocess.PIPE, text=True) as launcher:
        assert any("carries on" in said for said in launcher.stderr)
        launcher.send_signal(signal_number)
        assert launcher.wait(timeout=20) == 130
        assert "died" not in launcher.stderr.read()
    assert not ranks.survivors(tmp_path)
    assert places.work_folder(tmp_path / "out").exists()


def test_a_full_disk_is_named_and_the_job_resumes(distq, job, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small file system needs root on Linux")
    try:
        start = time.monotonic()
        (tmp_path / "filler").write_bytes(bytes(650_000))
        # As if the disk had filled after the plan was made.
        code = "import sys, distq.backend, distq.cli; distq.backend.prepare()\n"
        code += "from distq.plan.forecast import Forecast\n"
        code += "Forecast.require_disk_space = lambda _: None; sys.exit(distq.cli.main())"
        result = ranks.run(2, "-c", code, *job, "--no-sensitivity")
        assert result.returncode == 1 and time.monotonic() - start < 60
        assert result.stderr.count("No space left on device") == 1
        assert not ranks.survivors(tmp_path) and not (tmp_path / "out").exists()

        (tmp_path / "filler").unlink()
        status, _, err = distq(*job, "--no-sensitivity")
        assert (status, "from the journal" in err) == (0, True), err
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)
