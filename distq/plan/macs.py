"""Which Macs run a checkpoint, and with how much context."""

import bisect
from dataclasses import dataclass

import mlx.core as mx

from distq.backend import device
from distq.plan.precisions import Precisions
from distq.tracing.caches import Held, held_by_caches
from distq.tracing.model import TracedModel

_GIB = 2**30
_MEMORY_OF_MACS = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
# From so many GB up, as Macs report it on macOS 26.
_WORKING_SETS = ((128, 0.84), (64, 0.81), (32, 0.78), (16, 0.74), (0, 2 / 3))
_LEAST_CONTEXT, _CONTEXT_IF_UNKNOWN = 1024, 2**17


@dataclass(frozen=True)
class Fit:
    """A Mac's memory, as it is sold, and the tokens of context that it holds."""

    memory_gb: int
    context: int


@dataclass(frozen=True)
class CacheSize:
    """What stock mlx-lm keeps of a conversation, without a quantized cache.

    longest: the model's whole context, if its config tells.
    """

    caches: tuple[Held, ...]
    longest: int | None

    @staticmethod
    def of(source: TracedModel, precisions: Precisions) -> "CacheSize":
        network, stored_as = source.network, device.dtype_named(precisions.dtype)
        dtypes = {n: mx.float32 if n in precisions.precise else stored_as for n in network.shapes}
        return CacheSize(tuple(held_by_caches(network, dtypes)), source.folder.context_length)

    def within(self, context: int) -> int:
        return min(context, self.longest or context)

    def bytes_at(self, context: int) -> int:
        return sum(held.bytes_at(context) for held in self.caches)

    def most_at(self, context: int) -> int:
        return sum(held.most_at(context) for held in self.caches)


def working_set(memory: int) -> int:
    """What macOS lets the GPU have by default."""
    return int(memory * next(share for least, share in _WORKING_SETS if memory >= least * _GIB))


def room_on(memory: int) -> int:
    """For weights and cache. The reserve is LM Studio's, and shrinks for less than 8 GB."""
    usable = working_set(memory)
    return usable - max(min(3 * _GIB, usable * 9 // 16), usable // 20)


def fitting(weights: int, cache: CacheSize) -> list[Fit]:
    """From the smallest Mac that runs it, to the smallest that holds its whole context."""
    most, found = cache.longest or _CONTEXT_IF_UNKNOWN, []
    contexts = [*range(_LEAST_CONTEXT, most, _LEAST_CONTEXT), most]
    for gigabytes in _MEMORY_OF_MACS:
        room = room_on(gigabytes * _GIB) - weights
        if held := bisect.bisect_right(contexts, room, key=cache.most_at):
            found.append(Fit(gigabytes, contexts[held - 1]))
        if held == len(contexts):
            break
    return found


def in_words(fits: list[Fit]) -> str:
    if not fits:
        return f"no single Mac of up to {_MEMORY_OF_MACS[-1]} GB"
    first, *others = fits
    rest = "".join(f", {fit.memory_gb} GB with {fit.context:,}" for fit in others)
    return f"a Mac of {first.memory_gb} GB with {first.context:,} tokens of context{rest}"
