import json

import mlx.core as mx
import pytest
from mlx_lm import load
from mlx_lm.generate import generate_step

from distq.evaluate import gates
from distq.evaluate.behaviour import Examination, loops
from distq.evaluate.positions import Stretch
from distq.events import ignore
from distq.generate import batches
from distq.settings.gates import GateSettings
from distq.sources.locating import locate
from tests import tiny

CALL = '<tool_call>[{"name": "%s", "arguments": {"city": "%s"}}]</tool_call>'


@pytest.fixture(scope="module")
def chat(make_model):
    return make_model(dtype="float32", chat=True, max_position_embeddings=2048)


def test_a_fine_checkpoint_passes_and_a_coarse_one_fails(quantize, verify, distq, chat, tmp_path):
    fine, _ = quantize(chat, "--preset", "nearest", "--bits", 8, name="fine")
    flags = ["--behaviour", "--answer-length", 8, "--long-context", 512, "--num-samples", 13]
    coarse = tmp_path / "coarse"
    distq("quantize", "-m", chat, "--mlx-path", coarse, "--preset", "nearest", "--bits", 2)
    status, found, _ = verify(fine, coarse, *flags, "--report", tmp_path / "page.html")
    good, bad = found["checkpoints"]
    assert (status, good["failures"]) == (3, [])
    assert any("--min-same-tokens" in failure for failure in bad["failures"])
    assert [(s["start"], s["stop"]) for s in good["behaviour"]["kl_by_position"]] == [
        (0, 256),
        (256, 512),
    ]
    assert "Same answers" in (tmp_path / "page.html").read_text()


def test_a_job_gates_on_its_long_context(distq, chat, text_file, tmp_path):
    job = [*tiny.job(chat, tmp_path / "out", text_file), "--preset", "nearest", "--json"]
    status, out, _ = distq(*job, "--max-context-kl", 1e-6, "--long-context", 600, "--max-tokens", 0)
    found = json.loads(out)
    assert (status, found["behaviour"]["kl_by_position"][-1]["stop"]) == (3, 600)
    assert "--max-context-kl" in found["failures"][0]


@pytest.mark.parametrize("room", [2**40, 0])
def test_answers_in_a_batch_are_those_of_stock_mlx_lm(quantize, chat, monkeypatch, room):
    out, _ = quantize(chat, "--preset", "nearest")
    prompts = [[0, 5, 6], [0, 9, 8, 7, 6, 5], [0, 30]]
    expected = [
        [t for t, _ in generate_step(mx.array(p), load(str(out))[0], max_tokens=5)] for p in prompts
    ]
    ending, model = expected[1][2], batches.in_little_memory(load(str(out))[0], 2**40 - room)
    cut = [one[: one.index(ending) + 1] if ending in one else one for one in expected]
    assert batches.greedy(model, prompts, {ending}, 5, ignore, "") == cut


def test_each_kind_of_fault_in_an_answer_is_counted_and_can_gate(chat):
    exam = Examination.of(locate(str(chat)), False, (), 128)

    def said(text):
        return [*exam.tokenizer.encode(text, add_special_tokens=False), exam.tokenizer.eos_token_id]

    right = said(CALL % ("get_weather", "Lisbon"))
    theirs = [said("dame kilo")] * exam.asked + [right] * 5 + [said("no idea")]
    faulty = [CALL % ("get_weather", "Porto"), CALL % ("set_timer", "Lisbon"), CALL[:30]]
    ours = [[7, 8] * 64] * 6 + theirs[6 : exam.asked] + [right, right, *map(said, faulty), right]
    found = exam.compared(ours, theirs, [Stretch(0, 9, 0.0)])
    assert (found.identical, found.unended, found.looping) == (0.5, 0.5, 0.5)
    assert (found.tool_calls, found.tools_parsed, found.tools_same_name, found.tools_same) == (
        5,
        0.8,
        0.6,
        0.4,
    )
    assert len(gates.of_behaviour(GateSettings(behaviour=True), found)) == 3

    silent = exam.compared(*[[said("no")] * len(theirs)] * 2, [Stretch(0, 9, 0.0)])
    assert not gates.of_behaviour(GateSettings(behaviour=True), silent)
    assert "cannot be judged" in gates.of_behaviour(GateSettings(min_tool_match=0.5), silent)[0]


def test_a_loop_is_told_from_a_repeat():
    assert loops([1, 2, *[3, 4, 5] * 9]) and loops([*range(20)] * 3)
    assert not loops([*range(20)] * 2) and not loops([4] * 10) and not loops([*[3] * 40, 1, 2])


def test_a_long_context_that_the_text_cannot_fill_is_judged_in_full_or_fails(
    distq, chat, tmp_path, monkeypatch, stand_in
):
    (short := tmp_path / "short.txt").write_text(tiny.prose(700, seed=1))
    job = [*tiny.job(chat, tmp_path / "out", short), "--json", "--max-tokens", 0]
    job += ["--behaviour", "--answer-length", 8, "--min-same-tokens", 0, "--long-context", 1024]
    monkeypatch.setattr("distq.calibration.wikitext.read_split", lambda _: tiny.prose(2000, 2))
    status, out, err = distq(*job)
    assert (status, json.loads(out)["behaviour"]["kl_by_position"][-1]["stop"]) == (0, 1024), err

    monkeypatch.setattr("distq.calibration.wikitext.read_split", lambda _: "")
    status, out, _ = distq(*job, "--upload-repo", "lab/a")
    assert (status, stand_in.repositories) == (3, {})
    assert "--max-context-kl cannot be judged" in json.loads(out)["failures"][0]
