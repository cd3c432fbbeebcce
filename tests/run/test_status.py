import json
import shlex
import socket
import subprocess
import time

from tests import ranks, tiny


def status(distq, output):
    code, out, err = distq("status", output, "--json")
    assert code == 0, err
    return json.loads(out)["jobs"]


def test_a_job_on_two_ranks_runs_is_killed_carries_on_and_is_finished(
    distq, llama, text_file, tmp_path
):
    output, waiting = tmp_path / "my out", tmp_path / "waiting"
    assert distq("status", output)[0] == 2
    code = (
        "import os, sys, time, pathlib, distq.cli; distq.backend.prepare()\n"
        "from distq.run.journal import Journal; write = Journal.write\n"
        "def then_wait(journal, name, entry):\n"
        "    write(journal, name, entry)\n"
        "    if name == 'block-0':\n"
        f"        (file := pathlib.Path({str(waiting)!r})).touch()\n"
        "        while file.exists(): time.sleep(0.05)\n"
        "        os.kill(os.getpid(), 9)\n"
        "Journal.write = then_wait; sys.exit(distq.cli.main())"
    )
    line = ranks.line(2, "-c", code, *tiny.job(llama, output, text_file), "--restart")
    with subprocess.Popen(line, stdin=subprocess.DEVNULL) as process:
        while not waiting.exists():
            assert process.poll() is None
            time.sleep(0.05)
        (running,) = status(distq, output)
        waiting.unlink()
    assert (running["state"], running["progress"]) == ("running", "1 of 2 blocks are done")
    assert running["hosts"] == [socket.gethostname()] * 2 and running["ends"]

    (stopped,) = status(distq, output)
    assert (stopped["state"], stopped["progress"]) == ("stopped", running["progress"])
    assert "killed" in stopped["cause"] and stopped["command"] in distq("status", output)[1]
    code, _, err = distq(*shlex.split(stopped["command"])[4:])
    assert (code, "This job resumes: 1 of its 2 blocks are done" in err) == (0, True), err
    (finished,) = status(distq, output)
    assert (finished["state"], "held-out KL" in finished["progress"]) == ("finished", True)


def test_sizes_that_were_interrupted_in_training_are_not_finished(
    distq, llama, text_file, tmp_path
):
    job = [*tiny.job(llama, tmp_path / "all", text_file), "--bits", "2,3", "--distill-steps", 2]
    with tiny.interrupted_after("training-course"):
        assert distq(*job)[0] == 130
    found = status(distq, tmp_path / "all")
    assert [(one["state"], one["cause"]) for one in found] == [
        ("stopped", "it was interrupted")
    ] * 2
    assert distq(*job)[0] == 0
    assert [one["state"] for one in status(distq, tmp_path / "all")] == ["finished"] * 2
