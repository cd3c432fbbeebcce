"""A small process beside each rank, which speaks for it when it cannot speak for itself.

The rank writes a line whenever its work changes. If the pipe closes before the last line,
the rank died. Joining and leaving block inside MPI, where no Python thread runs, so the guard
also enforces their deadline. It runs as a script, so that it starts without importing MLX.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

import psutil

JOINING, LEAVING = "waiting for the other ranks to join", "waiting for the other ranks to finish"
_EXPECTED_END = "ending"
LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun")
_DAEMONS = ("prted", "orted")


class Guard:
    def __init__(self, name: str, timeout: float) -> None:
        line = [sys.executable, "-P", __file__, "watch", name, str(timeout)]
        self._process = subprocess.Popen(line, stdin=subprocess.PIPE, bufsize=0)
        self.tell(JOINING)

    def tell(self, activity: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(activity.encode() + b"\n")

    def expect_end(self) -> None:
        """The rank is about to exit, and has said why."""
        self.tell(_EXPECTED_END)


def outlast_launcher(timeout: float) -> None:
    """mpirun and its daemons wait for ever for a host that is cut off. End ours if it lingers."""
    for process in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(LAUNCHERS + _DAEMONS):
                line = [sys.executable, "-P", __file__, "reap", str(process.pid), str(timeout / 10)]
                quiet = subprocess.DEVNULL
                subprocess.Popen(
                    line, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
                )
                return


def _reap(pid: str, grace: float, /) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(int(pid))
        family = [p for p in launcher.children(recursive=True) if p.pid != os.getpid()]
        for process in psutil.wait_procs([*family, launcher], min(grace, 5))[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _watch(name: str, timeout: float, /) -> None:
    # mpirun stops a job by signalling process groups. Ending with the rank, we report no death.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    rank, activity = os.getppid(), JOINING
    while True:
        deadline = timeout if activity in (JOINING, LEAVING, _EXPECTED_END) else None
        if not select.select([0], [], [], deadline)[0]:
            remedy = "Check that every host is awake, and run distq doctor under mpirun."
            if sys.platform == "darwin":
                remedy += " Allow your terminal in Privacy & Security > Local Network."
            _say(f"{name} gave up after {timeout:g} s of {activity}. {remedy}")
            outlast_launcher(timeout)
            os.kill(rank, signal.SIGKILL)
            return
        lines = os.read(0, 2**16).decode(errors="replace").splitlines()
        if not lines:
            if activity not in (LEAVING, _EXPECTED_END):
                _say(f"{name} died, perhaps for lack of memory. It was at: {activity}.")
            return
        activity = lines[-1]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"distq: error: {message}\n".encode())


if __name__ == "__main__":
    {"watch": _watch, "reap": _reap}[sys.argv[1]](sys.argv[2], float(sys.argv[3]))
