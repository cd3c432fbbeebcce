"""GPTQ's error on held-out text, against the calibration tokens that each input of a layer had.

It rounds a sample of the rows of a few layers of a Llama to 3 bits. Errors are given as a share of
those that the same clipping leaves without GPTQ. Hessians are kept in --work-dir.
"""

import argparse
import itertools
from pathlib import Path

from distq import backend

backend.prepare()

import mlx.core as mx  # noqa: E402
import numpy as np  # noqa: E402

from benchmarks import runs  # noqa: E402
from distq.backend import device, kernels  # noqa: E402
from distq.calibration.corpus import Reader  # noqa: E402
from distq.cluster import Cluster  # noqa: E402
from distq.events import ignore  # noqa: E402
from distq.methods import cholesky, hessians  # noqa: E402
from distq.methods.rounding import Linear, Rounder  # noqa: E402
from distq.settings import PRESETS, Precision, Recipe  # noqa: E402
from distq.settings.data import DataSettings  # noqa: E402
from distq.sources.locating import locate  # noqa: E402
from distq.stages.targets import by_token  # noqa: E402
from distq.tracing.model import TracedModel  # noqa: E402
from distq.tracing.streams import Stream  # noqa: E402

LAYERS = ("mlp.down_proj", "mlp.up_proj")
_ROWS, _HELD_OUT_TOKENS, _TOKENS_AT_ONCE = 192, 4096, 4096


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text_curve", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="texts to judge on")
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2**n for n in range(13, 19)])
    parser.add_argument("--sequence-length", type=int, default=512)
    parser.add_argument("--damping", type=float, nargs="+", default=[1], help="times distq's own")
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    device.keep_freed_buffers()
    with kernels.fast_kernels():
        model = TracedModel(locate(options.model), False, Cluster())
        model.fetch()
        rows = list(measure(model, options))
    header = [
        "layer",
        "tokens",
        "tokens an input",
        "damping",
        *(text.name for text in options.text),
    ]
    print(runs.table(header, rows))


def measure(model: TracedModel, options: argparse.Namespace):
    paths = [f"model.layers.{block}.{layer}" for layer in LAYERS for block in options.blocks]
    unseen = [next(inputs(model, text, _HELD_OUT_TOKENS, 512, paths)) for text in options.text]
    files = summed(model, options, paths)
    for path, tokens in itertools.product(paths, options.tokens):
        weight = model.read(model.network.part_of(path))[f"{path}.weight"].astype(mx.float32)
        linear, width = Linear(weight[:: len(weight) // _ROWS], Precision(3, 64)), weight.shape[1]
        statistics = hessians.from_sums(mx.load(str(files[path, tokens])), width)
        for times in options.damping:
            factors = cholesky.factorise(
                cholesky.plus_diagonal(statistics.hessian, (times - 1) * statistics.damping)
            )
            ours, plain = (
                Rounder(recipe, mx.bfloat16).calibrated({0: linear}, factors)[0].expand()
                for recipe in (PRESETS["fast"], Recipe(range_search=True))
            )
            shares = (
                error(x[path], ours - linear.weight) / error(x[path], plain - linear.weight)
                for x in unseen
            )
            name = path.removeprefix("model.layers.")
            yield [name, tokens, tokens // width, times, *(f"{share:.3f}" for share in shares)]


def summed(model: TracedModel, options: argparse.Namespace, paths: list[str]) -> dict:
    """By path and count of tokens, the file with the sums of its Hessian."""
    length, sums = options.sequence_length, {path: {} for path in paths}
    files = {
        key: options.work_dir / f"{key[0]}-{key[1]}-{length}.safetensors"
        for key in itertools.product(paths, options.tokens)
    }
    if all(map(Path.exists, files.values())):
        return files
    batches = inputs(model, options.data, max(options.tokens), length, paths)
    for done, batch in enumerate(batches, 1):
        for path, x in batch.items():
            terms = hessians.products(hessians.Observation(x, None, relative(x)))
            sums[path] = {name: sums[path].get(name, 0) + term for name, term in terms.items()}
            mx.eval(sums[path])
            if file := files.get((path, done * _TOKENS_AT_ONCE)):
                mx.save_safetensors(str(file), sums[path])
    return files


def inputs(model: TracedModel, text: Path, tokens: int, length: int, paths: list[str]):
    """Yields the layers' inputs in the source, by path, a few windows at a time."""
    reader, network = Reader(model.folder, False, ignore), model.network
    windows = reader.for_calibration(DataSettings(data=str(text)), tokens // length, length, 0)
    depth, outer = max(map(network.part_of, paths)) + 1, model.read(None)
    blocks = [network.expand(model.read(index)) for index in range(depth)]
    for some in np.split(windows.windows, tokens // _TOKENS_AT_ONCE):
        stream, seen = Stream.begin(network, outer, some, Cluster()), {path: [] for path in paths}
        for weights in blocks:
            traces = {window: stream.trace(weights, window) for window in stream.tokens}
            for path, trace in itertools.product(paths, traces.values()):
                seen[path] += [by_token(trace.inputs[path])] if path in trace.inputs else []
            stream = stream.arrived({window: trace.result for window, trace in traces.items()})
        yield {path: mx.concatenate(parts) for path, parts in seen.items()}


def relative(x: mx.array) -> mx.array:
    """(tokens, 1). Each token counts by its own size, or a few huge ones would decide for all."""
    return 1 / mx.square(x).mean(-1, keepdims=True)


def error(x: mx.array, miss: mx.array) -> float:
    return float((mx.square(x @ miss.T) * relative(x)).mean())


if __name__ == "__main__":
    main()
