"""Reach hosts over ssh, and give each the very distq that runs here."""

import contextlib
import hashlib
import io
import json
import os
import secrets
import shlex
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distq.cli.launch import probe
from distq.cli.launch.hostfile import Host, is_local
from distq.errors import DistqError

SSH_OPTIONS = (
    *("-o", "BatchMode=yes", "-o", "ConnectTimeout=10"),
    *("-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=8"),
)
_ANSWER_SECONDS, _INSTALL_SECONDS = 60, 1800
_SSH_REMEDIES = {
    "Could not resolve": "Check its name in the hostfile, or give its address.",
    "Host key verification": "Run `ssh {name}` once, and accept its key.",
    "Permission denied": "Run `ssh-copy-id {name}`, so that no password is needed.",
    "Connection refused": "Turn on Remote Login there, in System Settings > General > Sharing.",
}
_INSTALL = """set -e
cache="$HOME/.cache/distq"; env="$cache/$1"; python=$2; shift 2
mkdir -p "$cache"; cd "$cache"
if [ ! -e "$env/complete" ]; then
  PATH="$PATH:$cache/tools/bin:$HOME/.local/bin:/opt/homebrew/bin"
  if ! uv --version >/dev/null 2>&1; then
    python3 -m venv "$cache/tools"; "$cache/tools/bin/python" -m pip install --quiet uv; hash -r
  fi </dev/null
  rm -rf "$env"
  uv venv --quiet --python "$python" "$env" </dev/null
  uv pip install --quiet --python "$env/bin/python" "$@" </dev/null
  touch "$env/complete"
fi
packages=$("$env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
rm -rf "${packages:?}/distq"; tar -x -C "$packages" -f -
"""


class Unreachable(DistqError):
    pass


@dataclass(frozen=True)
class Site:
    """A host that is ready. prefix: its environment. addresses: (interface, address/prefix)."""

    host: Host
    prefix: str
    addresses: list[tuple[str, str]]


def prepare(host: Host, needs_mlx_vlm: bool, say: Callable[[str], None]) -> Site:
    """Check that a host answers, and install distq there unless it already has this build."""
    here = probe.describe()
    found = here
    if not is_local(host):
        answer = run(host, 'cd /; "$1" -m distq.cli.launch.probe', sys.executable)
        found = _last_json(answer.stdout)
        vision = [f"mlx-vlm=={here['mlx_vlm']}"] * needs_mlx_vlm
        if found.get("build") != here["build"] or (vision and found["mlx_vlm"] != here["mlx_vlm"]):
            say(f"Installing distq on {host.name}, in ~/.cache/distq")
            found = _install(host, probe.requirements() + vision)
    return Site(host, found["prefix"], [(name, address) for name, address in found["addresses"]])


@contextlib.contextmanager
def common_prefix(sites: Sequence[Site]) -> Iterator[str]:
    """One path that leads to each host's environment, since mpirun gives all hosts one command."""
    if all(site.prefix == sys.prefix for site in sites):
        yield sys.prefix
        return
    link = f"/tmp/distq-{secrets.token_hex(8)}"

    def unlink(host: Host) -> None:
        with contextlib.suppress(Unreachable):
            run(host, 'rm -f "$1"', link)

    with contextlib.ExitStack() as undo:
        for site in sites:
            made = run(
                site.host, '[ -e "$2" ] || ln -s "$1" "$2"; [ "$2" -ef "$1" ]', site.prefix, link
            )
            if made.returncode:
                raise DistqError(f"{site.host.name}: {_reason(made)}. Make its /tmp writable.")
            undo.callback(unlink, site.host)
        yield link


def run(
    host: Host, script: str, *arguments: str, send: bytes = b"", seconds: int = _ANSWER_SECONDS
) -> subprocess.CompletedProcess[bytes]:
    """Run a shell script on a host. Its arguments arrive intact, whatever they hold."""
    line = ["sh", "-c", script, "sh", *arguments]
    if not is_local(host):
        line = ["ssh", *SSH_OPTIONS, host.name, shlex.join(line)]
    try:
        done = subprocess.run(line, input=send, capture_output=True, timeout=seconds, check=False)
    except FileNotFoundError as error:
        raise DistqError("There is no ssh here. Install an OpenSSH client.") from error
    except subprocess.TimeoutExpired as error:
        raise Unreachable(f"{host.name} did not answer in {seconds} s. Wake it up.") from error
    if done.returncode == 255:  # ssh's own failures
        said = done.stderr.decode(errors="replace")
        remedy = next(
            (remedy for symptom, remedy in _SSH_REMEDIES.items() if symptom in said),
            "Check that it is awake, and its cable.",
        )
        raise Unreachable(
            f"{host.name} does not answer over ssh: {_reason(done)}. "
            + remedy.format(name=host.name)
        )
    return done


def _install(host: Host, pins: list[str]) -> dict[str, Any]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for file in probe.package_files():
            tar.add(file.resolve(), os.path.relpath(file, probe.PACKAGE.parent))
    python = "{}.{}".format(*sys.version_info)
    name = "env-" + hashlib.sha256(" ".join([python, *pins]).encode()).hexdigest()[:12]
    done = run(
        host, _INSTALL, name, python, *pins, send=archive.getvalue(), seconds=_INSTALL_SECONDS
    )
    if not done.returncode:
        done = run(host, 'cd /; "$HOME/.cache/distq/$1/bin/python" -m distq.cli.launch.probe', name)
    found = _last_json(done.stdout)
    if found.get("build") != probe.build():
        raise DistqError(
            f"Installing distq on {host.name} failed: {_reason(done)}. That host needs uv or "
            "python3 (xcode-select --install), and must reach PyPI."
        )
    return found


def _last_json(output: bytes) -> dict[str, Any]:
    """Login scripts may print before the probe does."""
    with contextlib.suppress(ValueError, IndexError):
        found = json.loads(output.splitlines()[-1])
        if isinstance(found, dict):
            return found
    return {}


def _reason(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    return " ".join(map(str.strip, lines[-3:])).rstrip(".") or f"exit status {done.returncode}"
