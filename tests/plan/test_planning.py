import dataclasses
import json
import math
import re
import shutil

import mlx.core as mx
import psutil
import pytest

from distq.backend import device, speed
from distq.backend.speed import Speed
from distq.cluster import Cluster
from distq.cluster.collectives import Link, owner_of
from distq.plan import layouts, machines, sharing, text
from distq.settings import QuantizeSettings
from distq.sources.folder import ModelFolder
from distq.tracing import window
from distq.tracing.model import TracedModel
from distq.tracing.spill import SpillMap
from tests import tiny
from tests.shapes import planned


@pytest.fixture
def no_overhead(monkeypatch):
    """So that limits of a tiny model's size mean something."""
    monkeypatch.setattr(sharing, "overhead", lambda _: 0)


@pytest.fixture
def spills(monkeypatch):
    folders, spill = [], SpillMap.spill

    def noted(spilling, *arguments):
        folders.append(spilling.budget.folder)
        spill(spilling, *arguments)

    monkeypatch.setattr(SpillMap, "spill", noted)
    return folders


@pytest.mark.parametrize("flags", [["--bits", 3], ["--target-bits", 3.7]])
def test_a_dry_run_needs_no_weights_writes_nothing_and_knows_the_size(
    distq, quantize, llama, text_file, tmp_path, monkeypatch, flags
):
    monkeypatch.setattr(TracedModel, "fetch", pytest.fail)
    monkeypatch.setattr(ModelFolder, "fetch_weights", pytest.fail)
    status, out, err = distq(
        *tiny.job(llama, tmp_path / "out", text_file), *flags, "--dry-run", "--json"
    )
    assert (status, "Time: about" in err, list(tmp_path.iterdir())) == (0, True, [])
    monkeypatch.undo()
    plan = json.loads(out)
    assert plan["layers_estimated"] == ("--target-bits" in flags)
    assert plan["size_bytes"] == pytest.approx(quantize(llama, *flags)[1]["size_bytes"], rel=0.01)


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--max-memory", "20MB"], 1, "Give it --max-memory"),
        (["--max-memory", "20MB", "--data", "self"], 1, "3-bit copy of the source"),
        (["--max-memory", "lots"], 2, "like 14GB"),
        (["--work-dir", "/no/such/folder"], 1, "cannot write in /no/such/folder"),
        (["--shares", "1,1"], 2, "one for each of the 1 ranks"),
        (["--shares", "0"], 2, "like 2,1,1"),
        (["--parallel", "rows"], 2, "auto, data, blocks"),
    ],
)
def test_a_job_that_cannot_run_is_refused(distq, llama, text_file, tmp_path, flags, status, said):
    found, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file), *flags)
    assert (found, said in err, list(tmp_path.iterdir())) == (status, True, [])


@pytest.mark.parametrize(
    ("name", "inputs"), [("Llama-3-8B", 14336), ("Llama-3-70B", 28672), ("Qwen3-30B-A3B", 768 * 16)]
)
def test_the_text_follows_the_widest_layer_or_an_experts_share_whatever_the_stages(name, inputs):
    for preset in ("fast", "balanced", "best"):
        work = planned(name, 128 * 10**9, preset=preset).work
        assert (work.train * work.length, work.length) == (text.TOKENS_AN_INPUT * inputs, 512)


def test_a_small_disk_is_refused_before_any_work(distq, llama, text_file, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    status, _, err = distq(*tiny.job(llama, tmp_path / "out", text_file))
    assert (status, "100.0 kB is free" in err, list(tmp_path.iterdir())) == (1, True, [])
    status, out, _ = distq(*tiny.job(llama, tmp_path / "out", text_file), "--dry-run", "--json")
    assert (status, json.loads(out)["disks"][0]["free_bytes"]) == (1, 100_000)


def test_like_ranks_get_like_shares_whatever_a_trial_finds(monkeypatch):
    class Pair(Cluster):
        def all_gather(self, value):
            slowed = (value[0], Speed(1, 1, 1, 1, 1, True)) if isinstance(value, tuple) else value
            return [slowed, value]

    trial = speed.TYPICAL_CORE
    monkeypatch.setattr(speed, "measure", lambda _: trial)
    (agreed,) = {m.speed for m in machines.measure(QuantizeSettings(model="m"), Pair())}
    assert agreed == machines.measure(QuantizeSettings(model="m"), Cluster())[0].speed


def test_other_programs_count_and_metal_s_memory_is_wired(monkeypatch):
    host, wired = psutil.virtual_memory()._replace(total=64 * 10**9, available=10**10), []
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 48e9})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: wired.append(size) or 0)
    monkeypatch.setattr(device, "resident_bytes", lambda: 10**9)
    with device.limited(None):
        assert device.memory_per_rank() == 11e9
    assert wired == [11e9, 0]


@pytest.mark.bytewise
def test_the_least_memory_that_is_accepted_spills_and_gives_the_same_bytes(
    distq, quantize, make_model, text_file, tmp_path, no_overhead, spills, monkeypatch
):
    # A late free can add an array to one measurement, and a limit set by that has room to spare.
    measure, measured = window.measure, {}

    def measure_once(network, *job):
        if job not in measured:
            measured[job] = measure(network, *job)
        return measured[job]

    monkeypatch.setattr(window, "measure", measure_once)
    # Heads that share keys are one product, whose last bits change if it is cut by heads.
    llama = make_model(num_key_value_heads=4)
    roomy, _ = quantize(llama, name="roomy")
    assert not spills
    tight, limit = tmp_path / "tight", 0.001
    job = [*tiny.job(llama, tight, text_file), "--work-dir", tmp_path]
    for _ in range(4):  # refusals from the config and from a measured window, and the job
        if needs := re.search(r"needs ([\d.]+) MB", distq(*job, "--max-memory", f"{limit}MB")[2]):
            limit = round(float(needs[1]) + 0.1, 1)
    assert set(spills) == {str(tmp_path)}
    assert (roomy / "model.safetensors").read_bytes() == (tight / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_block_of_experts_larger_than_the_limit(quantize, make_model, no_overhead, spills):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 48, "intermediate_size": 512}
    source, limit = make_model("mixtral", dtype="float32", **sizes), 32_000_000
    assert limit < 48 * 3 * 128 * 512 * 4
    weights = mx.load(str(source / "model.safetensors"))
    # One file entry an expert, as these models are released.
    for name in [name for name in weights if "switch_mlp" in name]:
        number = {"gate": 1, "down": 2, "up": 3}[name.split(".")[-2].removesuffix("_proj")]
        prefix = name.partition("switch_mlp")[0]
        weights |= {
            f"{prefix}experts.{e}.w{number}.weight": w for e, w in enumerate(weights.pop(name))
        }
    mx.eval(weights)
    mx.save_safetensors(str(source / "model.safetensors"), weights)
    del weights
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    _, report = quantize(source, "--max-memory", "32MB", "--num-samples", 4, "--no-range-search")
    assert spills and mx.get_peak_memory() - before < limit
    assert report["blocks"][0]["kept"] == "calibrated"


def test_experts_that_no_token_reached_are_reported_and_sound(
    distq, make_model, text_file, tmp_path
):
    source = make_model("mixtral", num_hidden_layers=1, num_local_experts=16, intermediate_size=64)
    flags = ["--num-samples", 1, "--sequence-length", 4, "--tesseraq-steps", 2, "--json"]
    status, out, err = distq(*tiny.job(source, tmp_path / "out", text_file), *flags)
    assert (status, "16 experts had under" in err) == (0, True)
    for tokens in json.loads(out)["blocks"][0]["coverage"].values():
        assert (sum(tokens), min(tokens)) == (4 * 2, 0)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    assert config["model.layers.0.block_sparse_moe.gate"]["bits"] == 8


def test_distillation_that_cannot_fit_is_refused_before_the_first_block(
    distq, llama, text_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("distq.plan.training._BYTES_PER_TUNED_WEIGHT", 10**9)
    status, _, err = distq(*tiny.job(llama, tmp_path / "o", text_file), "--distill-steps", 4)
    assert (status, "Training needs" in err, "Block  0" in err) == (1, True, False)


ETHERNET, THUNDERBOLT = Link(0.11e9, 2e-4), Link(4e9, 5e-5)


def lay_out(links, speeds=None, model="Llama-3-8B", preset="fast", **flags):
    """The sharing and the seconds of a job on made-up Macs, of which the first has the source."""
    plan, mac = planned(model, 128 * 10**9, preset=preset), speed.TYPICAL_MAC
    made_up = [
        dataclasses.replace(
            plan.machines[0],
            speed=dataclasses.replace(mac, matmul=share * mac.matmul),
            link=link,
            has_source=link is None,
        )
        for link, share in zip([None, *links], speeds or [1] * 9, strict=False)
    ]
    chosen = sharing.choose(plan.work, made_up, QuantizeSettings(model="m", **flags))
    return chosen, sum(layouts.seconds(plan.work, made_up, chosen.layout).values())


def test_auto_shares_windows_on_a_quick_link_and_blocks_on_a_slow_one():
    assert not lay_out([THUNDERBOLT])[0].layout.cuts
    layout = lay_out([ETHERNET] * 3)[0].layout
    lengths = list(map(len, layout.runs(32).values()))
    assert layout.by_blocks and len(lengths) == 4 and lengths == sorted(lengths, reverse=True)


@pytest.mark.parametrize("model", ["Llama-3-8B", "Qwen3-30B-A3B"])
@pytest.mark.parametrize("mode", ["auto", "data"])
def test_adding_a_mac_never_makes_a_job_slower(model, mode):
    links, before = [THUNDERBOLT, Link(1e5, 0.01), ETHERNET, ETHERNET], math.inf
    for count in range(len(links) + 1):
        chosen, seconds = lay_out(links[:count], model=model, parallel=mode)
        assert seconds <= before + 10
        assert (2 in chosen.slowing) == (count > 1)
        before = min(before, seconds)
    assert len(lay_out(links, model=model, shares="1,1,1,1,1")[0].layout.ranks) > 2


def test_shares_follow_speeds_and_any_run_of_windows_is_balanced():
    assert lay_out([THUNDERBOLT], [1, 0.9])[0].layout.shares == (1, 1)
    shares = lay_out([THUNDERBOLT] * 2, [1, 0.5, 1])[0].layout.shares
    assert shares == (2, 1, 2)
    for start in range(7):
        assert sorted(owner_of(start + i, shares) for i in range(5)) == [0, 0, 1, 2, 2]
