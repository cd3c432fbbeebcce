import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest

from distq.cli.launch.hostfile import Host, read_hostfile
from distq.cli.launch.mpirun import Ranks
from distq.cluster import Cluster, transport
from distq.errors import DistqError
from distq.settings import QuantizeSettings
from tests import ranks, tiny


@pytest.mark.parametrize(
    "text",
    [
        "a.local slots=1\nme@10.0.0.2 slots=2\n",
        "\ufeff# mine\r\n\r\n  a.local  # the big one\r\nme@10.0.0.2\tSlots = 2 max_slots=4",
        "a.local\nme@10.0.0.2\nme@10.0.0.2\n",
        "a.local:1\nme@10.0.0.2:2\n",
        "a.local\n10.0.0.2\nme@10.0.0.2\n",
        json.dumps([{"ssh": "a.local", "ips": []}, {"ssh": "me@10.0.0.2"}, {"ssh": "me@10.0.0.2"}]),
        json.dumps({"hosts": [{"ssh": name} for name in ("a.local", *["me@10.0.0.2"] * 2)]}),
    ],
)
def test_hostfiles_as_people_type_them(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hostfile(tmp_path / "hosts") == [Host("a.local", 1), Host("me@10.0.0.2", 2)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# nothing\n", "names no host"),
        ("a\nb c\n", "line 2"),
        ("a slots=0", "slots=N"),
        ("a:2 slots=3", "slots twice"),
        ("me@a\nyou@A", "two users"),
        ("-oOption=x", "not a host"),
        ('[{"ips": []}]', "entry 1"),
        ("[{", "not valid JSON"),
    ],
)
def test_broken_hostfiles_name_the_cause(tmp_path, text, said):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(DistqError, match=said):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    "alias", ["root@localhost", "127.0.0.1", "127.0.1.1", socket.gethostname()]
)
def test_all_names_of_this_machine_are_one_host(tmp_path, alias):
    (tmp_path / "hosts").write_text(f"localhost:2\n{alias}\n")
    assert read_hostfile(tmp_path / "hosts") == [Host("localhost", 3)]


def test_the_example_hostfiles_read():
    slots = {
        f.name: sum(h.slots for h in read_hostfile(f)) for f in (ranks.ROOT / "hostfiles").iterdir()
    }
    assert slots == {"local": 2, "two-macs": 2, "four-macs-thunderbolt": 4}


def test_smoke_quantize_verify_generate_and_load(make_model, text_file, tmp_path):
    """The whole path under real mpirun, from another folder, with awkward names."""
    data = shutil.copy(text_file, tmp_path / "my $text; 'x'.txt")
    _, *flags = tiny.job(make_model(chat=True), 'it\'s "out" *', data.name)
    (tmp_path / "rows.csv").write_text("body\n" + tiny.prose(2000, seed=1))
    flags += ["--data", "*.csv,weight=0.5", "--text-field", "body"]
    hostfile = ranks.ROOT / "hostfiles" / "local"
    line = [ranks.ROOT / "launch.sh", "--hostfile", hostfile, *flags, "--tesseraq-steps", 2]
    result = subprocess.run(list(map(str, line)), cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "on 2 ranks" in result.stderr
    assert result.stdout.count("Verdict") == 2
    assert result.stderr.count("of them split") == 2
    assert "tokens per second" in result.stderr
    model, tokenizer = mlx_lm.load(str(tmp_path / 'it\'s "out" *'))
    assert mlx_lm.generate(model, tokenizer, "dame", max_tokens=4)


def test_each_host_has_its_own_memory_limit(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2 Memory = 48 GB\nb\nc max_memory=1.5GiB\n")
    hosts = Ranks(read_hostfile(tmp_path / "hosts"), sys.prefix)
    assert hosts.max_memory("8GB") == "48GB,48GB,8GB,1.5GiB"
    settings = QuantizeSettings(model="m", max_memory=hosts.max_memory(None))
    assert [settings.memory_of(rank, 4) for rank in range(4)] == [48e9, 48e9, None, 1.5 * 2**30]
    (tmp_path / "hosts").write_text("a\nb memory=lots")
    with pytest.raises(DistqError, match="line 2: the memory lots is not a size"):
        read_hostfile(tmp_path / "hosts")


def test_the_rdma_devices_of_the_working_ranks_reach_mlx(tmp_path, monkeypatch):
    rows = [[None, "ab", "ac"], ["ba", None, "bc"], ["ca", "cb", None]]
    entries = [{"ssh": name, "rdma": row} for name, row in zip("abc", rows, strict=True)]
    (tmp_path / "hosts").write_text(json.dumps({"backend": "jaccl", "hosts": entries}))
    line = Ranks(read_hostfile(tmp_path / "hosts"), sys.prefix).line([])
    assert "--leave-session-attached" in line
    monkeypatch.setattr(os, "environ", dict([line[line.index("-x") + 1].split("=")]))

    def devices(**_):
        return json.loads(Path(os.environ["MLX_IBV_DEVICES"]).read_text())

    monkeypatch.setattr(mx.distributed, "is_available", lambda _: True)
    monkeypatch.setattr(mx.distributed, "init", devices)
    monkeypatch.setattr(transport, "_members", {})
    transport._given_devices.cache_clear()
    assert transport.connect_other("jaccl", Cluster(), [0, 2]) == [[None, "ac"], ["ca", None]]
    transport._given_devices.cache_clear()
