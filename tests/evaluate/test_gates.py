import json

import mlx.core as mx
import pytest
from mlx_lm import generate, load

from tests import tiny


def scramble(array):
    return array[::-1]


def poison(array):
    return array * float("nan")


@pytest.mark.parametrize(
    ("flag", "figure"),
    [
        ("--max-kl", lambda quality: quality["kl"]),
        ("--max-perplexity-ratio", lambda q: q["perplexity"] / q["source_perplexity"]),
    ],
)
def test_a_gate_turns_at_its_figure(verify, sound, flag, figure):
    found = figure(verify(sound)[1]["quality"])
    assert verify(sound, flag, found)[0] == 0
    status, report, said = verify(sound, flag, found * 0.999)
    assert (status, len(report["failures"])) == (3, 1)
    assert flag in report["failures"][0] and "FAILED" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("array", "change", "part"),
    [
        (None, None, None),
        ("model.layers.0.self_attn.v_proj.weight", scramble, "block 0"),
        ("model.layers.2.mlp.down_proj.weight", scramble, "block 2"),
        ("model.layers.1.mlp.up_proj.scales", poison, "block 1"),
        ("model.embed_tokens.weight", scramble, "embeddings"),
        ("lm_head.weight", scramble, "head"),
    ],
)
def test_one_damaged_layer_fails_the_gate_and_is_found(verify, sound, altered, array, change, part):
    status, report, said = verify(
        altered(sound, array, change) if part else sound, "--max-kl", 0.05
    )
    suspect = report["worst_part"]["name"] if report["worst_part"]["stands_out"] else None
    assert (status, suspect) == (3 if part else 0, part)
    assert (f"{part} stands out" in said) == bool(part)
    assert all(other["own"] < 0.02 for other in report["parts"] if other["name"] != part)


@pytest.mark.parametrize(
    ("damage", "flags"),
    [(40.0, ["--max-kl", 1e9]), (float("nan"), []), (float("nan"), ["--no-source"])],
)
def test_a_ruined_checkpoint_always_fails(verify, sound, altered, tmp_path, damage, flags):
    ruined = altered(sound, "lm_head.scales", lambda scales: scales * damage)
    status, report, said = verify(ruined, "--report", tmp_path / "r.html", *flags)
    assert (status, report["quality"]["verdict"], "RUINED" in said) == (3, "ruined", True)
    assert "RUINED" in (tmp_path / "r.html").read_text()


def test_quantize_keeps_an_output_that_fails_a_gate(distq, llama, text_file, tmp_path):
    job = [*tiny.job(llama, tmp_path / "out", text_file), "--preset", "nearest", "--json"]
    status, printed, _ = distq(*job, "--max-kl", 1e-6)
    report, written = json.loads(printed), tiny.contents(tmp_path / "out")
    assert (status, "--max-kl" in report["failures"][0]) == (3, True)
    assert report["generation"]["answers"][0]["text"]
    status, _, said = distq(*job, "--max-kl", 1)
    assert (status, "already holds" in said) == (0, True)
    assert tiny.contents(tmp_path / "out") == written


def test_the_answer_is_stock_mlx_lm_s(verify, make_model):
    model = make_model("llama", chat=True)
    _, report, _ = verify(model, "--prompt", "ba do", "--prompt", "ki", "--max-tokens", 6)
    network, tokenizer = load(str(model))
    for answer, prompt in zip(report["generation"]["answers"], ("ba do", "ki"), strict=True):
        turn = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(turn, add_generation_prompt=True)
        assert answer["text"].strip() == generate(network, tokenizer, tokens, max_tokens=6).strip()


def test_an_overflow_that_float32_hides_ruins_the_verdict_and_fails_the_generation(
    verify, make_model, altered
):
    def enlarge(weight):
        return mx.sign(weight) * 3e4

    model = altered(make_model(dtype="float16"), "model.layers.1.mlp.down_proj.weight", enlarge)
    status, report, _ = verify(model, "--source", model, "--max-tokens", 2)
    assert (status, report["quality"]["verdict"]) == (3, "ruined")
    assert report["quality"]["source_perplexity"] > 1
    assert "not finite at token 1" in report["failures"][-1]


def test_a_config_that_mlx_lm_cannot_load_fails_the_generation(verify, sound, altered):
    copy = altered(sound, "lm_head.weight", lambda same: same)
    config = json.loads((copy / "config.json").read_text())
    config["quantization"]["lm_head"] = {"bits": 2, "group_size": 32}
    (copy / "config.json").write_text(json.dumps(config))
    status, report, _ = verify(copy, "--max-tokens", 2)
    assert (status, "cannot load" in report["generation"]["failure"]) == (3, True)


def test_a_model_too_large_for_memory_is_not_loaded(verify, sound, monkeypatch):
    monkeypatch.setattr("distq.evaluate.review._ROOM_TO_RUN", 10**9)
    status, report, said = verify(sound, "--max-tokens", 2)
    assert (status, report["generation"]["answers"]) == (0, [])
    assert "Skipped" in said and "The whole model needs" in said


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-kl", "nan"),
        ("--max-kl", "inf"),
        ("--max-perplexity-ratio", -1),
        ("--report", "model.safetensors"),
        ("--prompt", " "),
        ("--prompt", "\udcff"),
        ("--prompt", "ba do " * 200, "--max-tokens", 2),
        ("--prompt", "ba", "--max-tokens", 0),
    ],
)
def test_a_wrong_check_is_refused_before_any_work(distq, verify, llama, text_file, tmp_path, flags):
    job = tiny.job(llama, tmp_path / "out", text_file)
    for status, _, said in (distq(*job, *flags), verify(llama, "--source", llama, *flags)):
        assert (status, flags[0] in said) == (2, True)
    assert not list(tmp_path.iterdir())
