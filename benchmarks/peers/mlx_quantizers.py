"""mlx-lm's plain and mixed rounding, AWQ, GPTQ and DWQ, on the same CPU fast path as distq."""

import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.optimizers
from mlx import nn
from mlx_lm.convert import mixed_quant_predicate_builder
from mlx_lm.quant import awq, dwq, gptq

from benchmarks.peers.checkpoint import Checkpoint
from benchmarks.peers.expanding import expanding_products
from benchmarks.peers.job import Job, Report
from distq.backend import device
from distq.backend.kernels import fast_kernels

SEED = 123  # the default of all three
# The default, 1e-6, is for thousands of windows. These gave the least held-out loss in short
# trials on SmolLM2-135M, at one window a step.
DWQ_LEARNING_RATES = {2: 3e-4, 3: 1e-4, 4: 3e-5}


def run_awq(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    settings = {"n_grid": 20}
    awq.awq_quantize(
        checkpoint.model,
        mx.array(job.train),
        awq.AWQ_MODEL_CONFIGS[checkpoint.config["model_type"]],
        group_size=job.group_size,
        bits=job.bits,
        embed_group_size=job.group_size,
        embed_bits=job.embed_bits,
        **settings,
    )
    return settings


def run_gptq(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    settings = {"batch_size": 8}
    gptq.gptq_quantize(
        checkpoint.model,
        mx.array(job.train),
        bits=job.bits,
        group_size=job.group_size,
        fallback_bits=job.embed_bits,
        fallback_group_size=job.group_size,
        **settings,
    )
    return settings


def run_dwq(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    rate = DWQ_LEARNING_RATES[min(job.bits, 4)]
    settings = {"learning_rate": rate, "batch_size": 1, "temperature": 2.0} | job.overrides
    teacher = copy.deepcopy(checkpoint.model)
    checkpoint.round_to_nearest()
    dwq.dwq_quantize(
        checkpoint.model,
        lambda batch, _, split: teacher(batch),
        mlx.optimizers.Adam(learning_rate=settings["learning_rate"], bias_correction=True),
        train_data=[(window, 0) for window in job.train.tolist()],
        valid_data=[(window, 0) for window in job.held_out.tolist()],
        batch_size=settings["batch_size"],
        max_seq_length=job.train.shape[1],
        seed=SEED,
        dtype=mx.float32,
        temperature=settings["temperature"],
    )
    return settings


def run_convert(checkpoint: Checkpoint, _: Job) -> dict[str, Any]:
    checkpoint.model.set_dtype(checkpoint.dtype)  # in which mlx_lm.convert rounds
    checkpoint.round_to_nearest()
    return {}


def run_mixed(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    recipe = {2: "mixed_2_6", 3: "mixed_3_4", 4: "mixed_4_6"}[job.bits]
    precision_of = mixed_quant_predicate_builder(recipe, checkpoint.model, job.group_size)
    checkpoint.model.set_dtype(checkpoint.dtype)
    nn.quantize(
        checkpoint.model,
        class_predicate=lambda path, layer: (
            isinstance(layer, nn.Linear) and "lm_head" not in path and precision_of(path, layer)
        ),
    )
    return run_convert(checkpoint, job) | {"recipe": recipe}


QUANTIZERS = {"mlx-awq": run_awq, "mlx-gptq": run_gptq, "mlx-dwq": run_dwq}
QUANTIZERS |= {"mlx-convert": run_convert, "mlx-mixed": run_mixed}


def run(job: Job, path: Path, report: Report) -> None:
    mx.random.seed(SEED)
    checkpoint = Checkpoint(job)
    device.keep_freed_buffers()
    with fast_kernels(), expanding_products(), report.timed():
        report.settings |= QUANTIZERS[report.method](checkpoint, job)
        mx.eval(checkpoint.model)
    report.versions = {name: version(name) for name in ("mlx-lm", "mlx")}
    checkpoint.save(path)
