import dataclasses
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert

from distq import verification as library
from distq.calibration.corpus import Reader
from distq.checkpoint.provenance import read_provenance
from distq.cluster import Cluster
from distq.evaluate.subjects import find_subjects
from distq.events import ignore
from distq.run.preparation import read_corpus
from distq.settings import QuantizeSettings, VerifySettings
from distq.sources.locating import locate
from tests import ranks, stock, tiny


def scored_windows(model, text, marks="", count=5, length=40):
    settings = VerifySettings(
        checkpoint=str(model), data=str(text), num_samples=count, sequence_length=length
    )
    folder = locate(str(model))
    return Reader(folder, False, ignore).for_verify(settings, marks).windows


def test_figures_match_an_independent_computation(verify, quantize, make_model, other_text):
    source = make_model("gpt2", bos=False)
    out, _ = quantize(source, "--bits", 2)
    status, report, _ = verify(out)

    windows = scored_windows(source, other_text)
    p, q = (stock.log_probs(model, windows[:, :-1]) for model in (source, out))
    kl = (np.exp(p) * (p - q)).sum(-1).ravel()
    expected = {"kl": kl.mean(), "kl_max": kl.max(), "scored_tokens": 200}
    expected |= {"kl_median": np.median(kl), "kl_p99": np.percentile(kl, 99)}
    for name, log_probs in (("source_perplexity", p), ("perplexity", q)):
        losses = -np.take_along_axis(log_probs, windows[:, 1:, None], -1)
        expected[name] = np.exp(losses.mean())
        expected[f"{name}_error"] = expected[name] * losses.std(ddof=1) / np.sqrt(losses.size)
    quality = report["quality"]
    assert status == 0
    assert {name: quality[name] for name in expected} == pytest.approx(expected, 2e-4)
    for count in (1, 5):
        agreed = (np.argsort(-q)[..., :count] == p.argmax(-1)[..., None]).any(-1).mean()
        assert quality[f"top{count}_agreement"] == pytest.approx(agreed, abs=0.006)
        assert agreed < 0.99
    assert sum(quality["kl_histogram"][:7]) == (kl < 0.1).sum()
    stored = sum(array.nbytes for array in mx.load(str(out / "model.safetensors")).values())
    weights = sum(weight.size for weight in stock.weights(source).values())
    assert (report["size_bytes"], report["bits_per_weight"]) == (stored, 8 * stored / weights)


def test_a_model_has_no_distance_from_itself(verify, llama):
    status, report, _ = verify(llama, "--source", llama, "--max-kl", 0, "--max-perplexity-ratio", 1)
    quality = report["quality"]
    assert (status, report["worst_part"]) == (0, None)
    assert (quality["kl_max"], quality["top1_agreement"], quality["verdict"]) == (0, 1, "excellent")


def test_another_tool_s_checkpoint_has_perplexity_alone_without_a_source(verify, llama, tmp_path):
    convert(str(llama), str(tmp_path / "theirs"), quantize=True)
    _, compared, _ = verify(tmp_path / "theirs", "--source", llama)
    status, alone, said = verify(tmp_path / "theirs")
    assert (status, alone["source"], alone["quality"]["kl"]) == (0, None, None)
    assert alone["quality"]["perplexity"] == compared["quality"]["perplexity"]
    assert compared["quality"]["kl"] > 0
    assert "--source" in said and "UNRATED" in said and "KL" not in said
    status, _, said = verify(tmp_path / "theirs", "--max-kl", 1)
    assert (status, "--max-kl needs one" in said) == (2, True)


@pytest.mark.parametrize(
    ("mode", "bits", "group_size"), [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
)
def test_mlx_s_other_modes_are_read(verify, llama, other_text, tmp_path, mode, bits, group_size):
    out = tmp_path / "theirs"
    convert(str(llama), str(out), quantize=True, q_mode=mode, q_bits=bits, q_group_size=group_size)
    status, report, _ = verify(out, "--source", llama, "--max-tokens", 1)
    expected = stock.kl(llama, out, scored_windows(llama, other_text)[:, :-1])
    assert (status, report["quality"]["kl"]) == (0, pytest.approx(expected, 1e-3))
    assert {(x["bits"], x["group_size"]) for x in report["layers"]} == {(bits, group_size)}
    assert report["bits_per_weight"] == pytest.approx(bits + 8 / group_size, abs=0.03)


def test_the_source_gets_the_checkpoint_s_adapter(verify, quantize, deep, sound, tmp_path):
    (tuned := tmp_path / "tuned").mkdir()
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    arrays = {
        f"{layer}.lora_{name}.weight": mx.random.normal(shape, key=mx.random.key(0))
        for name, shape in (("A", (4, 256)), ("B", (128, 4)))
    }
    mx.save_safetensors(str(tuned / "adapter_model.safetensors"), arrays)
    (tuned / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    out, _ = quantize(deep, "--preset", "nearest", "--bits", 8, "--adapter-path", tuned)
    assert verify(out, "--max-kl", 0.01)[0] == 0
    status, _, said = verify(out, sound)
    assert (status, "same adapter" in said) == (2, True)
    (out / "distq.json").unlink()
    assert verify(out, "--source", deep, "--max-kl", 0.01)[0] == 3


def test_a_source_that_has_gone_can_be_done_without(verify, sound, tmp_path):
    copy = shutil.copytree(sound, tmp_path / "copy")
    status, _, said = verify(copy)
    assert (status, "--no-source" in said) == (1, True)
    status, report, _ = verify(copy, "--no-source")
    assert (status, report["quality"]["verdict"]) == (0, "unrated")
    assert verify(copy, sound)[0] == 0
    record = json.loads((copy / "distq.json").read_text())
    (copy / "distq.json").write_text(json.dumps(record | {"job": {"model": "revision 0"}}))
    status, _, said = verify(copy, sound)
    assert (status, "different sources" in said) == (2, True)


def test_checkpoints_side_by_side_score_as_they_do_alone(verify, sound, deep, tmp_path):
    convert(str(deep), str(tmp_path / "theirs"), quantize=True, q_bits=3)
    gate = ("--max-kl", 0.05)
    status, together, said = verify(sound, tmp_path / "theirs", *gate)
    alone = [verify(model, "--source", deep, *gate)[1] for model in (sound, tmp_path / "theirs")]
    assert [report | {"format_version": 1} for report in together["checkpoints"]] == alone
    headings, first, second = said.splitlines()[-3:]
    assert (status, "failed" in first, "failed" in second) == (3, False, True)
    assert headings.index("Size") + 2 == first.index("kB") == second.index("kB")


def test_a_source_of_another_depth_is_compared_only_at_the_end(verify, sound, llama):
    _, report, said = verify(sound, "--source", llama)
    assert (report["parts"], report["quality"]["kl"] > 0.1) == ([], True)
    assert "blocks do not compare" in said


def test_ranks_change_nothing(verify, small, sound, altered, tmp_path):
    """The ranks get unequal shares, and the second has no window to measure parts on."""
    damaged = altered(sound, "model.layers.2.mlp.down_proj.weight", lambda codes: codes[::-1])
    line = [sound, damaged, "--max-tokens", 2, "--max-kl", 0.05]
    _, expected, _ = verify(*line, "--report", tmp_path / "one.html")
    line += ["--json", "--report", tmp_path / "two.html"]
    result = ranks.distq(2, "verify", *small, *line)
    assert result.returncode == 3, result.stderr
    assert json.loads(result.stdout) == expected
    assert (tmp_path / "two.html").read_text() == (tmp_path / "one.html").read_text()


def test_the_function_returns_one_report_and_writes_its_page(sound, other_text, tmp_path):
    settings = VerifySettings(checkpoint=str(sound), data=str(other_text), num_samples=2)
    settings = dataclasses.replace(settings, report=str(tmp_path / "new" / "page.html"))
    report = library.verify(settings, Cluster(), ignore)
    assert (report.exit_status, report.checkpoint) == (0, str(sound))
    assert f"{report.quality.kl:.4f}" in (tmp_path / "new" / "page.html").read_text()


def test_no_checkpoint_s_calibration_text_is_scored(quantize, llama, text_file):
    def runs(windows):
        return {tuple(w[i : i + 24]) for w in windows.tolist() for i in range(1, len(w) - 23)}

    def calibration(seed):
        job = {"data": str(text_file), "num_samples": 13, "sequence_length": 48, "seed": seed}
        settings = QuantizeSettings(model=str(llama), **job)
        return runs(read_corpus(settings, locate(str(llama)), ignore).windows)

    flags = ("--preset", "nearest", "--range-search")
    one, two = (quantize(llama, *flags, "--seed", seed, name=f"out{seed}")[0] for seed in (1, 2))
    both = find_subjects(VerifySettings(checkpoint=str(one), others=(str(two),)), ignore).marks
    clear_of_one, clear_of_both = (
        runs(scored_windows(llama, text_file, marks, 900, 48))
        for marks in (read_provenance(one).calibration_marks, both)
    )
    assert calibration(2) & clear_of_one
    assert not calibration(1) & clear_of_one
    assert not (calibration(1) | calibration(2)) & clear_of_both


def test_models_that_do_not_compare_are_refused(verify, llama, make_model, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    tiny.save_tokenizer(other, seed=3)
    for line, cause in (
        ((llama, "--source", other), "different tokenizers"),
        ((llama, other, "--source", llama), "different tokenizers"),
        ((llama, other), "different tokenizers"),
        ((llama, "--source", make_model("llama", vocab_size=448)), "384 logits"),
    ):
        status, _, said = verify(*line)
        assert (status, cause in said) == (1, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "Upgrade distq"),
        ({"report": []}, "is damaged"),
        ({"source": 5}, "is damaged"),
        ({"calibration_marks": "a"}, "is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(verify, sound, tmp_path, change, cause):
    record = shutil.copytree(sound, tmp_path / "copy") / "distq.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    status, _, said = verify(record.parent)
    assert (status, cause in said) == (1, True)


def test_what_loaders_would_refuse_is_shown(verify, sound, tmp_path):
    copy = shutil.copytree(sound, tmp_path / "copy")
    mx.save_safetensors(str(copy / "stray.safetensors"), {"a": mx.zeros(1)})
    status, report, said = verify(copy, "--no-source", "--report", tmp_path / "page.html")
    assert (status, len(report["problems"])) == (0, 1)
    for shown in (report["problems"][0], said, (tmp_path / "page.html").read_text()):
        assert "stray.safetensors" in shown


def test_calibration_text_is_left_out_even_without_the_run_log(
    quantize, llama, text_file, tmp_path
):
    out, _ = quantize(llama, "--preset", "nearest", "--range-search")
    known = read_provenance(out).calibration_marks
    (tmp_path / "out.distq.jsonl").unlink()
    assert known and not read_provenance(out).calibration_marks
    settings = VerifySettings(checkpoint=str(out), source=str(llama), data=str(text_file))
    assert find_subjects(settings, ignore).marks == known
