import json
import re

import pytest

from distq.cli.doctor import models
from distq.methods import affine
from tests import ranks, tiny

OTHER_MLX = (
    "import os, sys, importlib.metadata as m, distq.cli\n"
    "real, odd = m.version, os.environ['OMPI_COMM_WORLD_RANK'] == '1'\n"
    "m.version = lambda name: '0.1' if odd and name == 'mlx-lm' else real(name)\n"
    "sys.exit(distq.cli.main())"
)


def test_doctor_alone_gives_a_remedy_for_each_problem(distq, monkeypatch):
    monkeypatch.setattr("distq.backend.device.memory_per_rank", lambda: 10**9)
    status, out, _ = distq("doctor")
    assert status == 1
    assert all(text in out for text in ("Chip", "GFLOP/s", "mlx-lm", "Run fewer ranks"))


def test_doctor_measures_the_link_and_finds_another_version():
    result = ranks.run(2, "-c", OTHER_MLX, "doctor", "--json")
    first, second = json.loads(result.stdout)["hosts"]
    assert result.returncode == 1
    assert first["link"] is None and second["link"]["bytes_per_second"] > 1e6
    assert first["fast_path"] and first["matmul_gflops"] > 0
    assert "mlx-lm 0.1" in second["problems"][0]


def test_ranks_with_different_versions_do_not_start(llama, text_file, tmp_path):
    result = ranks.run(2, "-c", OTHER_MLX, *tiny.job(llama, tmp_path / "out", text_file))
    assert result.returncode == 1
    assert len(re.findall(r"Rank 1 on \S+ has mlx-lm 0.1", result.stderr)) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "kinds", [["dense"], pytest.param(["dense", "experts"], marks=pytest.mark.slow)]
)
def test_the_self_test_runs_every_stage_and_back_end(kinds):
    code = "import sys, distq.cli; distq.backend.prepare(); from distq.cli.doctor import models\n"
    code += "del models.CONFIGS['experts']\n" * ("experts" not in kinds)
    done = ranks.run(
        2, "-c", f"{code}sys.exit(distq.cli.main())", "doctor", "--self-test", "--json"
    )
    checks = {check["name"]: check["passed"] for check in json.loads(done.stdout)["self_test"]}
    not_run = {f"{kind}: over jaccl" for kind in kinds}
    assert {name for name, passed in checks.items() if not passed} == not_run, done.stderr
    assert len(checks) == 4 * len(kinds) and False not in checks.values()


def test_the_self_test_fails_for_a_stage_that_is_broken(distq, monkeypatch):
    monkeypatch.setattr(models, "CONFIGS", {"dense": models.CONFIGS["dense"]})
    pack_codes = affine.pack_codes
    monkeypatch.setattr(affine, "pack_codes", lambda codes, bits: pack_codes(codes[::-1], bits))
    status, out, _ = distq("doctor", "--self-test")
    assert (status, "FAILED           dense: every stage" in out) == (1, True)
