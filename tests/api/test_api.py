"""The Python API, and every example on its page and on the page of `generate`."""

import asyncio
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import distq as api
from distq.cluster import Cluster
from distq.sources.locating import locate
from tests import ranks, tiny

RANKS_SCRIPT = """
import os, signal, sys
import distq

# As for a background job, whose modules Python then tears down in another order.
signal.signal(signal.SIGINT, signal.SIG_IGN)
model, out, data = sys.argv[1:]
loaded = distq.load(model)

import mlx.core as mx

file = f"{out}.{os.getpid()}.mlxfn"  # loading has left MLX usable on this thread
mx.export_function(file, lambda x: x + 1, mx.ones(1))
mx.eval(mx.import_function(file)(mx.ones(1)))
shared = {"data": data, "sequence_length": 48}
made = distq.quantize(model=model, mlx_path=out, preset="nearest", num_samples=13, **shared)
try:
    distq.verify(checkpoint=out + "-absent/a/b")
except distq.DistqError:
    kl = distq.verify(checkpoint=out, num_samples=2, **shared).quality.kl
print("result", made.size_bytes, kl, distq.backend.prepare(), flush=True)
unfinished = loaded.generate("dame")
next(unfinished)
"""


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ranks.ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_examples_run(distq, make_model, text_file, tmp_path, monkeypatch, capsys, real):
    source = make_model(dtype="float32", chat=True, max_position_embeddings=640)
    if real:
        (folder := locate(tiny.REAL_CHAT_MODEL)).fetch_weights()
        source = folder.path
    monkeypatch.chdir(tmp_path)
    for name in ("my-model", "small-model"):
        shutil.copytree(source, name)
    shutil.copy(text_file, "notes.txt")
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a colour.\n/again\nAnd another?\n"))
    names, blocks = {}, examples("api.md", "python")
    for block in blocks:
        exec(block, names)
    assert len(blocks) >= 5 and "cancelled" in capsys.readouterr().out

    lines = "".join(examples("generate.md", "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("distq ")]
    assert len(commands) >= 5
    for command in commands:
        brief = ["--max-tokens", 4] * (command[0] == "generate" and "--max-tokens" not in command)
        status, _, err = distq(*command, *brief)
        assert status == 0, err
    if real:
        Path("runner").mkdir()
        for file in filter(Path.is_file, (ranks.ROOT / "runner").iterdir()):
            shutil.copy(file, "runner")
        Path(".venv").symlink_to(sys.prefix)
        others = [line for line in lines if line.startswith(("cmake", "runner/"))]
        others += [line for line in lines if "benchmarks" in line]
        path = {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": str(ranks.ROOT)}
        subprocess.run(["sh", "-ec", "\n".join(others)], env=os.environ | path, check=True)


def test_the_chat_loop_is_short_and_passes_mypy(tmp_path):
    (loop,) = (block for block in examples("api.md", "python") if "/again" in block)
    # The project's settings and this line are --strict, which as a flag would void mypy's cache.
    strict = "# mypy: disallow-untyped-calls\n"
    wrong = 'model.generate("x", temp="hot")  # type: ignore[arg-type]\n'
    (tmp_path / "chat.py").write_text(strict + loop + wrong)
    line = [sys.executable, "-m", "mypy", tmp_path / "chat.py"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ranks.ROOT)
    assert done.returncode == 0 and loop.count("\n") < 40, done.stdout


def test_ranks_write_what_the_command_writes_and_end_cleanly(quantize, llama, text_file, tmp_path):
    done = ranks.run(2, "-c", RANKS_SCRIPT, llama, tmp_path / "api", text_file)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    first, second = re.findall(r"result (\d+) (\S+) (None)", done.stdout)  # None: the fast path
    out, report = quantize(llama, "--preset", "nearest")
    assert first == second and int(first[0]) == report["size_bytes"] and float(first[1]) > 0
    ours, theirs = tiny.contents(tmp_path / "api"), tiny.contents(out)
    assert ours["model.safetensors"] == theirs["model.safetensors"]


def test_a_rank_that_fails_alone_ends_the_others(llama, monkeypatch, capsys):
    alone, statuses = Cluster(), []
    alone.all_fail_too, alone.abort = lambda: False, statuses.append
    monkeypatch.setattr("distq.api.jobs._cluster", lambda: alone)
    with pytest.raises(api.UsageError):
        api.verify(checkpoint=llama, seed=-1)
    assert statuses == [1] and re.search("rank 0 on .*--seed -1", capsys.readouterr().err, re.S)


def test_async_chunks_are_the_same_and_leave_the_event_loop_free(llama):
    model, loop_ran = api.load(llama), threading.Event()

    async def collect():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        answer = model.generate("dame", max_tokens=6, on_progress=lambda *_: loop_ran.wait(20))
        return [chunk async for chunk in answer]

    found, expected = asyncio.run(collect()), list(model.generate("dame", max_tokens=6))
    assert [(c.text, c.tokens[0].id) for c in found] == [(c.text, c.tokens[0].id) for c in expected]


def test_cancelling_a_task_cancels_its_prompt(llama):
    model, seen, cancelled = api.load(llama), [], threading.Event()

    async def give_up():
        def watch(done, _):
            seen.append(done)
            cancelled.wait(20)

        answer = model.generate("x " * 30, prefill_step_size=4, on_progress=watch)
        task = asyncio.ensure_future(anext(answer))
        while not seen:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return [chunk async for chunk in answer]

    assert asyncio.run(give_up()) == [] and seen == [0]


def test_gates_pages_and_dry_runs_work_as_their_flags_do(llama, text_file, tmp_path):
    job = {"model": llama, "mlx_path": tmp_path / "out", "preset": "nearest", "data": text_file}
    job |= {"num_samples": 2, "sequence_length": 16}
    assert api.dry_run(**job).layers
    with pytest.raises(api.UsageError, match=r"distq\.dry_run"):
        api.quantize(**job, dry_run=True)
    assert not (tmp_path / "out").exists()
    made = api.quantize(**job, max_kl=0.0, max_tokens=1, report=tmp_path / "page.html")
    assert "--max-kl" in " ".join(made.failures) and (tmp_path / "page.html").exists()


def test_mistakes_raise_at_the_call(llama):
    with pytest.raises(api.UsageError, match="--bits 7"):
        api.quantize(model=llama, bits=7)
    with pytest.raises(TypeError, match="temperature"):
        api.load(llama).generate("dame", temperature=1)
    with pytest.raises(api.UsageError, match='"role" and "content"'):
        api.load(llama).generate([{"role": "user"}])
    stub = (ranks.ROOT / "distq" / "__init__.pyi").read_text()
    assert {*re.findall(r" as (\w+)", stub), "__version__"} == set(api.__all__)
    assert all(getattr(api, name) for name in api.__all__)
