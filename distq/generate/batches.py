"""Many sequences at once, a token at a time, in as little memory as there is."""

from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import get_total_parameters

from distq.backend import device
from distq.events import Listener, Progress, ignore
from distq.generate.runtime import evaluated, made_ready
from distq.methods.affine import rows_of
from distq.methods.weights import in_groups
from distq.tracing import hooks
from distq.tracing.caches import held_by
from distq.tracing.trees import arrays_of

_MOST_ROWS, _TOKENS_AT_ONCE, _WEIGHTS_AT_ONCE = 64, 512, 2**21


def in_little_memory(model: nn.Module, beside: int) -> nn.Module:
    """Ready to run. beside: the bytes that should stay free.

    A CPU is quick only in float32, so where the whole model does not fit so, each linear is
    expanded for the moment of its use.
    """
    if not device.on_cpu() or 4 * get_total_parameters(model) + beside < 0.75 * device.room():
        return made_ready(model, ignore)
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
        if getattr(module, "mode", "affine") != "affine":
            continue
        if is_table:
            hooks.intercept(module, "__call__", _lookup, module)
        if is_table or type(module) in (nn.Linear, nn.QuantizedLinear):
            hooks.intercept(module, "as_linear" if is_table else "__call__", _product, module)
    return evaluated(model.eval())


def _lookup(_: nn.Module, forward: Callable[[mx.array], mx.array], ids: mx.array) -> mx.array:
    return forward(ids).astype(mx.float32)


def _product(module: nn.Module, _: object, x: mx.array) -> mx.array:
    stored, width, outputs = {f".{leaf}": array for leaf, array in module.items()}, x.shape[-1], []
    for run in in_groups(len(module["weight"]), max(1, _WEIGHTS_AT_ONCE // width)):
        outputs.append(x @ rows_of(stored, "", width, slice(run.start, run.stop)).T)
        mx.eval(outputs[-1])
    output = mx.concatenate(outputs, axis=-1)
    return output + module["bias"] if "bias" in module else output


def bytes_of_a_row(model: nn.Module, length: int) -> int:
    """Of one sequence's cache and logits."""
    cache = make_prompt_cache(model)
    logits = model(mx.zeros((1, 1), mx.int32), cache=cache)
    # One layer's cache is copied as it grows, and the logits are held several times.
    held = [one.bytes_at(length) for one in held_by(cache)]
    return sum(held) + 2 * max(held, default=0) + 24 * int(logits.shape[-1])


def rows_at_once(row_bytes: int) -> int:
    """0 if not even one fits."""
    return int(np.clip(0.8 * device.room() // row_bytes, 0, _MOST_ROWS))


def stepping(model: nn.Module) -> Callable[[Sequence[int] | np.ndarray], mx.array]:
    """A function from each row's next token to its logits for the one after: (rows, vocabulary)."""
    cache = make_prompt_cache(model)

    def step(tokens: Sequence[int] | np.ndarray) -> mx.array:
        logits = model(mx.array(np.asarray(tokens, np.int32))[:, None], cache=cache)
        return cast(mx.array, logits[:, -1].astype(mx.float32))

    return step


def greedy(
    model: nn.Module,
    prompts: list[list[int]],
    endings: set[int],
    most: int,
    report: Listener,
    task: str,
) -> list[list[int]]:
    """Each prompt's answer, with the token that ends it if one does."""
    length, answers = max(map(len, prompts)) + most, list[list[int]]()
    for batch in in_groups(len(prompts), max(1, rows_at_once(bytes_of_a_row(model, length)))):
        rows, cache = [list(prompts[i]) for i in batch], make_prompt_cache(model)
        starts = list(map(len, rows))
        # What all rows have goes in one pass. Then a row follows its prompt while that lasts.
        done, seen = [False] * len(rows), 0
        for position in range(min(starts), max(starts) + most):
            report(
                Progress(
                    task,
                    batch.start * most + min(position - min(starts), most - 1) * len(rows),
                    len(prompts) * most,
                )
            )
            fed = mx.array([(row + row[-1:] * position)[seen:position] for row in rows])
            for chunk in in_groups(fed.shape[1], max(1, _TOKENS_AT_ONCE // len(rows))):
                logits = model(fed[:, chunk.start : chunk.stop], cache=cache)[:, -1]
                mx.eval(arrays_of([layer.state for layer in cache]))
            seen, best = position, np.asarray(logits.astype(mx.float32)).argmax(-1).tolist()
            for i, row in enumerate(rows):
                if len(row) == position and not done[i]:
                    row.append(best[i])
                    done[i] = best[i] in endings or len(row) - starts[i] == most
            if all(done):
                break
        answers += [row[start:] for row, start in zip(rows, starts, strict=True)]
    report(Progress(task, len(prompts) * most, len(prompts) * most))
    return answers
