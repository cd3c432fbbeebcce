"""Sample calibration text from the source model: no download, and in the model's languages."""

import collections
from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from distq.backend import device
from distq.errors import DistqError
from distq.events import Listener, Notice, Progress, amount
from distq.generate import batches
from distq.methods.weights import in_groups
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_whole
from distq.tracing.hooks import slot

COPY_BITS = (8, 6, 4, 3)
_COPY_GROUP = 64
_ROWS_WANTED = 16
_LEAST_CHANCE = 1e-4  # of the likeliest token's; it spares summing the whole vocabulary


class NoRoom(DistqError):
    """For the model that is to write."""


def _no_room(what: str, needed: float) -> NoRoom:
    return NoRoom(
        f"{what} takes {amount(needed)}, and rank 0 has {amount(max(device.room(), 0))} left. "
        "Give --data a file or a dataset, or raise --max-memory."
    )


def copy_bytes(weights: int, bits: int = COPY_BITS[-1]) -> int:
    return int(weights * (bits + 32 / _COPY_GROUP) / 8)


def writer(folder: ModelFolder, trusted: bool, length: int, report: Listener) -> nn.Module:
    """The source, or where that does not fit, the finest copy of it that does."""
    model = load_whole(folder, trusted)
    arrays = dict(tree_flatten(model.parameters())).values()
    stored, weights = sum(a.nbytes for a in arrays), sum(a.size for a in arrays)
    del arrays
    # A CPU keeps its caches in float32.
    beside = _ROWS_WANTED * batches.bytes_of_a_row(model, length) * (1 + device.on_cpu())
    room = 0.8 * device.room() - min(beside, device.room() / 3)
    sizes = {bits: copy_bytes(weights, bits) for bits in COPY_BITS}
    if stored > room and "quantization" not in folder.config:
        bits = next((bits for bits, size in sizes.items() if size <= room), COPY_BITS[-1])
        if sizes[bits] > 0.9 * device.room():
            raise _no_room(f"To write its own text, a {bits}-bit copy of the model", sizes[bits])
        report(
            Notice(
                f"The source, of {amount(stored)}, does not fit in memory, so a quick "
                f"{bits}-bit copy writes the text."
            )
        )
        _round(model, bits)
        device.give_back_memory()
    return batches.in_little_memory(model, beside)


def _round(model: nn.Module, bits: int) -> None:
    """To nearest, in place, with one layer of the source in memory at a time. Routers stay."""
    for path in [path for path, module in model.named_modules() if hasattr(module, "to_quantized")]:
        owner, key = slot(model, path)
        weight = owner[key]["weight"]
        if weight.shape[-1] % _COPY_GROUP or (
            weight.ndim == 2 and 16 * len(weight) < weight.shape[1]
        ):
            continue
        mx.eval(weight)  # no GPU work may wait on the disk
        owner[key] = owner[key].to_quantized(_COPY_GROUP, bits)
        del weight
        mx.eval(owner[key].parameters())
        mx.clear_cache()


def sample(
    model: nn.Module,
    openings: Sequence[Iterator[list[int]]],
    endings: set[int],
    randoms: Sequence[np.random.Generator],
    length: int,
    report: Listener,
) -> np.ndarray:
    """(windows, length). In each, a new opening follows an ending."""
    needed = batches.bytes_of_a_row(model, length)
    if not (rows := batches.rows_at_once(needed)):
        raise _no_room("Beside the model, sampling one window", needed)
    windows, count = np.zeros((len(openings), length), np.int32), -(-len(openings) // rows)
    for number, batch in enumerate(in_groups(len(openings), -(-len(openings) // count))):
        own = slice(batch.start, batch.stop)
        for position, column in enumerate(
            _columns(model, openings[own], endings, randoms[own], length)
        ):
            windows[own, position] = column
            report(Progress("Sampling text", number * length + position + 1, count * length))
    report(Progress("Sampling text", count * length, count * length))
    return windows


def _columns(
    model: nn.Module,
    openings: Sequence[Iterator[list[int]]],
    endings: set[int],
    randoms: Sequence[np.random.Generator],
    length: int,
) -> Iterator[list[int]]:
    """Each position's tokens: a row follows its opening, and is then sampled at temperature 1."""
    step, given = batches.stepping(model), [collections.deque(next(row)) for row in openings]
    column = [row.popleft() for row in given]
    yield column
    for _ in range(1, length):
        logits = np.array(step(column))
        if not np.isfinite(peaks := logits.max(-1)).all():
            raise DistqError("The source model's output is not finite. Check its weights.")
        for i, row in enumerate(given):
            if row:
                column[i] = row.popleft()
                continue
            likely = np.flatnonzero(logits[i] >= peaks[i] + np.log(_LEAST_CHANCE))
            mass = np.exp(logits[i, likely] - peaks[i]).cumsum(dtype=np.float64)
            column[i] = int(likely[np.searchsorted(mass, randoms[i].random() * mass[-1])])
            if column[i] in endings:
                row.extend(next(openings[i]))
        yield column
