"""Several hosts on one Linux machine: network namespaces on two bridges, and an ssh into them."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

SLOW, QUICK = "10.213.1", "10.213.2"
_SSH = """export n=${{host##*.}} folder={folder} prefix={prefix} UV_CACHE_DIR={cache}
if [ -e "$folder/cut$n" ]; then
  echo "ssh: connect to host $host port 22: No route to host" >&2; exit 255
fi
# Installing needs the package index, which the namespaces cannot reach.
case "$*" in
  *"uv pip install"*) enter="nsenter --net=/proc/{tests}/ns/net";;
  *) enter="ip netns exec {namespace}$n";;
esac
cd /
exec $enter unshare --uts --mount sh -c '
  hostname "host$n"; mount -t tmpfs tmpfs "$folder/private"
  if [ -d "$folder/bare$n" ]; then
    mount -t tmpfs tmpfs "$prefix"; mount --bind "$folder/bare$n" /tmp
    export HOME="/tmp/a home" TMPDIR=/tmp
  fi
  exec sh -c "$1"' sh "$*"
"""


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True)


class Hosts:
    """Hosts 1 to 3. Only the first sees `private`."""

    def __init__(self, folder):
        self.folder, self.private = folder, folder / "private"
        self.names = {number: f"distq{os.getpid()}h{number}" for number in (0, 1, 2, 3)}
        self.hostfile = folder / "hosts"

    def on_first(self, *line):
        path = f"PATH={self.folder / 'bin'}:{os.environ['PATH']}"
        return ["ip", "netns", "exec", self.names[1], "env", path, *map(str, line)]

    def cut(self, number):
        for link in ("slow", "quick"):
            ip("-n", self.names[0], "link", "set", f"{link}{number}", "nomaster")
        (self.folder / f"cut{number}").touch()

    def processes(self):
        listings = (["ip", "netns", "pids", name] for name in self.names.values())
        return [int(pid) for line in listings for pid in subprocess.check_output(line).split()]

    def build(self):
        switch = self.names[0]
        for number in self.names:
            ip("netns", "add", self.names[number])
        for link, subnet in (("slow", SLOW), ("quick", QUICK)):
            ip("-n", switch, "link", "add", link, "up", "type", "bridge")
            for number in (1, 2, 3):
                host, port = self.names[number], f"{link}{number}"
                ip("-n", host, "link", "add", link, "type", "veth", "peer", port, "netns", switch)
                ip("-n", switch, "link", "set", port, "master", link, "up")
                ip("-n", host, "address", "add", f"{subnet}.{number}/24", "dev", link)
                for device in (link, "lo"):
                    ip("-n", host, "link", "set", "dev", device, "up")
        limit = ["tbf", "rate", "400mbit", "burst", "256kb", "latency", "50ms"]
        subprocess.run(
            ["tc", "-n", self.names[1], "qdisc", "add", "dev", "slow", "root", *limit], check=True
        )
        self.private.mkdir()
        self.hostfile.write_text("".join(f"{SLOW}.{number}\n" for number in (1, 2, 3)))
        fake_ssh(self.folder, _SSH.format(**self._shell_values()))

    def make_bare(self, number):
        """Give a host a /tmp and a home of its own, and no distq. Returns that home."""
        home = self.folder / f"bare{number}" / "a home"
        home.mkdir(parents=True)
        return home

    def _shell_values(self):
        cache = os.environ.get("UV_CACHE_DIR", os.path.expanduser("~/.cache/uv"))
        values = {"folder": self.folder, "prefix": sys.prefix, "cache": cache}
        values |= {"namespace": self.names[0][:-1], "tests": os.getpid()}
        return {name: shlex.quote(str(value)) for name, value in values.items()}


def fake_ssh(folder, body):
    """An `ssh` that drops its options, and runs `body` with $host and the command in $*."""
    script = folder / "bin" / "ssh"
    script.parent.mkdir()
    options = 'while case "$1" in -o) shift;; -*) ;; *) false;; esac; do shift; done'
    script.write_text(f"#!/bin/sh\n{options}\nhost=$1; shift\n{body}\n")
    script.chmod(0o755)
    return script.parent


@contextlib.contextmanager
def three_hosts(folder):
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2 on Linux")
    hosts = Hosts(folder)
    try:
        hosts.build()
        yield hosts
    finally:
        with contextlib.suppress(subprocess.CalledProcessError):
            for pid in hosts.processes():  # all were started by this test
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()
        for name in hosts.names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
