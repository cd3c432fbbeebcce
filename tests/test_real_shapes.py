"""Models of real size through the plan, tracing, the wire, the journal and the writer."""

import contextlib
import json
import math
import re
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from distq.backend import device
from distq.checkpoint import shards
from distq.cluster import Cluster, wire
from distq.errors import DistqError
from distq.events import ignore
from distq.run.journal import Entry, Journal
from distq.run.workspace import Workspace
from distq.sources.headers import read_header
from distq.tracing.streams import Stream
from tests import ranks, tiny
from tests.shapes import SHAPES, planned, traced


def stored(name, plan, part):
    """A part's arrays as a job would store them, unevaluated."""
    network, arrays = traced(name).network, {}
    for key, shape in network.shapes.items():
        path = key.removesuffix(".weight")
        if network.part_of(key) != part:
            continue
        arrays[key] = mx.zeros(shape, mx.bfloat16)
        if precision := plan.precisions.layers.get(path):
            arrays[key] = mx.zeros((*shape[:-1], shape[-1] * precision.bits // 32), mx.uint32)
            grid = mx.zeros((*shape[:-1], shape[-1] // precision.group_size), mx.bfloat16)
            arrays |= {f"{path}.scales": grid, f"{path}.biases": grid}
    return arrays


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_is_planned_traced_and_cut_into_messages(name):
    plan, network = planned(name, 128 * 10**9), traced(name).network
    assert network.weight_count / 1e9 == pytest.approx(SHAPES[name][0], rel=0.01)
    assert 4.4 < plan.forecast.bits_per_weight < 6.1
    assert plan.forecast.ranks[0].peak_bytes <= 128 * 10**9

    stream = Stream.begin(network, stored(name, plan, None), np.zeros((1, 64), int), Cluster())
    for index in range(network.depth):
        result = stream.trace(network.expand(stored(name, plan, index)), 0).result
        stream = stream.arrived({0: result})
    assert stream.trace({}, 0).result.shape == (
        1,
        64,
        network.layers[network.dataflow.head].shape[0],
    )

    # NumPy's zeros take no memory until they are touched.
    sizes = [array.nbytes for array in stored(name, plan, network.depth - 1).values()]
    sizes.append(2 * math.prod(network.layers[network.dataflow.head].shape))
    counts = [sum(map(len, spans)) for spans in wire.messages(np.zeros(n, np.uint8) for n in sizes)]
    assert sum(counts) == sum(sizes) and max(counts) <= wire.MESSAGE_BYTES


def test_an_array_that_overflows_mlx_s_dimensions_is_still_bytes():
    assert wire.octets(mx.zeros((2**15, 2**14), mx.uint32)).size == 2**31


@pytest.mark.parametrize(
    ("name", "memory"), [("Llama-3-70B", 9), ("Llama-3-70B", 26), ("Llama-3-8B", 6)]
)
def test_each_remedy_for_too_little_memory_works(name, memory):
    with pytest.raises(DistqError, match="This job needs") as refused:
        planned(name, memory * 10**9)
    for flag, value in re.findall(r"--([a-z-]+) (\w+)", str(refused.value)):
        if flag == "max-memory":
            assert planned(name, int(value.removesuffix("MB")) * 10**6).sharing.layout.ranks == (0,)
        else:
            flags = {flag.replace("-", "_"): int(value) if value.isdigit() else value}
            assert planned(name, memory * 10**9, **flags).sharing.layout.ranks == (0,)


def test_a_student_that_does_not_fit_in_memory_waits_on_disk():
    (rank,) = planned("Qwen3-32B", 28 * 10**9, preset="best").forecast.training.ranks
    assert rank.peak_bytes < 28 * 10**9 and rank.spilled_bytes > 10**10


def test_an_array_beyond_metal_s_buffer_limit_is_refused(monkeypatch):
    monkeypatch.setattr(device, "largest_array", lambda: 2**31)
    with pytest.raises(DistqError, match=r"One array of this model takes 2.82 GB"):
        planned("Gemma-3-27B", 128 * 10**9)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_s_largest_array_is_journaled_and_written(name, tmp_path):
    plan, network = planned(name, 128 * 10**9, embed_bits=8), traced(name).network
    arrays = stored(name, plan, None) | stored(name, plan, network.depth - 1)
    key = max(arrays, key=lambda key: arrays[key].nbytes)
    with contextlib.closing(Workspace(tmp_path / "out")) as workspace:
        workspace.open()
        journal = Journal(workspace, "the job", ignore)
        journal.write("embeddings", Entry({key: arrays.pop(key)}))
        read = journal.load("embeddings").arrays
        size = shards.write_weights(tmp_path, [read])
    assert read_header(tmp_path / "model.safetensors").tensors[key].nbytes == size > 5e8 / 10
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_array_of_over_2_gib_goes_from_a_source_through_two_ranks_into_a_shard(
    text_file, tmp_path
):
    """No group size divides its width, so it is stored as it is."""
    (source := tmp_path / "source").mkdir()
    rows, width, name = 2**18, 4104, "model.embed_tokens.weight"
    sizes = {"hidden_size": width, "head_dim": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    tiny.save_model(source, "llama", tie_word_embeddings=True, **sizes)
    weights = mx.load(str(source / "model.safetensors"))
    weights[name] = mx.tile(weights[name][:256], (rows // 256, 1))
    weights[name][-1] = 0.5
    mx.eval(weights)
    mx.save_safetensors(str(source / "model.safetensors"), weights)
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": rows}
    (source / "config.json").write_text(json.dumps(config))

    flags = ["--preset", "nearest", "--sequence-length", 8, "--max-memory", "7GB"]
    done = ranks.distq(2, *tiny.job(source, tmp_path / "out", text_file), *flags)
    assert done.returncode == 0, done.stderr
    written = mlx_lm.load(str(tmp_path / "out"))[0].model.embed_tokens.weight
    assert written.nbytes > 2**31
    assert np.array_equal(wire.octets(written), wire.octets(weights[name]))
    shutil.rmtree(tmp_path)
