import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from distq.backend.addresses import shared_subnets
from distq.checkpoint import places
from distq.cli.launch import network
from distq.cli.launch.hostfile import Host
from distq.cli.launch.remote import Site
from distq.errors import DistqError
from tests import ranks, tiny
from tests.cli.launch.hosts import QUICK, fake_ssh, three_hosts

LAUNCH = (sys.executable, "-m", "distq", "launch")


@pytest.fixture
def hosts(tmp_path):
    with three_hosts(tmp_path) as made:
        yield made


@pytest.fixture
def private_job(hosts, make_model, text_file):
    model = shutil.copytree(make_model(num_hidden_layers=4), hosts.private / "the model's")
    data = shutil.copy(text_file, hosts.private / 'a "text".txt')
    return [*tiny.job(model, hosts.private / "out", data)[1:], "--hostfile", hosts.hostfile]


@pytest.mark.parametrize("is_bare", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_hosts_of_which_only_the_first_has_the_files(hosts, private_job, is_bare):
    home = hosts.make_bare(3) if is_bare else None
    line = hosts.on_first(*LAUNCH, *private_job, "--sensitivity", "--tesseraq-steps", 2)
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert f"Network: {QUICK}.0/24, the fastest" in result.stderr
    assert result.stdout.count("Verdict") == 2
    start = json.loads(places.log_file(hosts.private / "out").read_text().splitlines()[0])
    assert [rank["host"] for rank in start["ranks"]][1:] == ["host2", "host3"]
    assert result.stderr.count("Installing distq on") == is_bare
    if is_bare:
        assert list(home.glob(".cache/distq/env-*/lib/*/site-packages/distq/job.py"))
        assert not list(home.parent.glob("distq-*"))


@pytest.mark.slow
def test_a_cut_link_ends_the_job_and_a_retry_finishes_without_that_host(hosts, private_job):
    options = ["--interface", "quick", "--timeout", 15, "--retries", 1, "--tesseraq-steps", 10]
    line = hosts.on_first(*LAUNCH, *private_job, *options)
    job = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with job.stderr:  # the fixture ends the job if this test fails

        def read_until(text):
            said = ""
            while text not in said:
                said += (more := job.stderr.readline())
                assert more, said
            return said

        read_until("Block  0")
        hosts.cut(3)
        cut = time.monotonic()
        said = read_until("The job failed")
        assert time.monotonic() - cut < 15
        assert re.search(r"rank 2 on host3 has been silent.* Blocks, \d of 4 done", said), said
        rest = job.stderr.read()
    assert job.wait() == 0, rest
    assert all(text in rest for text in ("carrying on without", "on 2 ranks", "from the journal"))
    assert not hosts.processes()


@pytest.mark.parametrize(
    ("symptom", "remedy"),
    [
        ("Permission denied (publickey).", "ssh-copy-id other.invalid"),
        ("Host key verification failed.", "accept its key"),
        ("ssh: connect to host other port 22: Connection refused", "Remote Login"),
    ],
)
def test_ssh_failures_are_explained(distq, tmp_path, monkeypatch, symptom, remedy):
    tools = fake_ssh(tmp_path, f"echo '{symptom}' >&2; exit 255")
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    (tmp_path / "hosts").write_text("localhost\nother.invalid\n")
    status, _, err = distq("launch", "--hostfile", tmp_path / "hosts")
    assert (status, symptom.rstrip(".") in err, remedy in err) == (1, True, True)


def test_only_networks_that_join_the_hosts_count():
    def site(*addresses):
        return Site(Host("h"), "", [(f"en{i}", address) for i, address in enumerate(addresses)])

    sites = [
        site("127.0.0.1/8", "172.17.0.1/16", "192.168.1.2/24", "10.0.0.1/24", "10.9.0.1/24"),
        site("127.0.0.1/8", "172.17.0.1/16", "192.168.1.3/24", "10.0.0.2/24"),
    ]
    addresses = [[address for _, address in site.addresses] for site in sites]
    assert shared_subnets(addresses) == ["10.0.0.0/24", "192.168.1.0/24"]
    assert network.choose(sites, "en2", pytest.fail, print) == "192.168.1.0/24"
    assert network.choose(sites, None, {"192.168.1.0/24": 5.0}.get, print) == "192.168.1.0/24"
    with pytest.raises(DistqError, match="they share"):
        network.choose(sites, "en4", pytest.fail, print)


def test_a_detached_job_outlives_its_terminal(llama, text_file, tmp_path):
    line = [*LAUNCH, "--detach", *tiny.job(llama, tmp_path / "out", text_file)[1:]]
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=True)
    child = int(re.search(r"kill (\d+)", result.stderr)[1])
    assert os.getsid(child) == child
    assert not ranks.survivors(tmp_path, patience=120)
    assert "tokens per second" in places.transcript_file(tmp_path / "out").read_text()
