"""Cut text into token windows and mix them. They depend on the text and the seed alone."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

Encode = Callable[[str], list[int]]

# Tokens average about four characters, so a passage nearly always fills a window.
CHARACTERS_PER_TOKEN = 8


class TooLittleText(Exception):
    """Holds the count of tokens that there are."""


def draw(
    pieces: Iterable[str], encode: Encode, bos: int | None, count: int, length: int, seed: int
) -> np.ndarray:
    """Draw `count` windows that do not overlap from the whole text: (count, length).

    The text is read once, and only the passages drawn are kept and tokenized.
    """
    body = length - (bos is not None)
    random = np.random.default_rng(seed)
    keyed = (
        (random.random(), position, passage)
        for position, passage in enumerate(passages(pieces, CHARACTERS_PER_TOKEN * length))
    )
    windows: list[list[int]] = []
    tails: dict[int, list[int]] = {}
    for _, position, passage in heapq.nsmallest(4 * count, keyed):
        tokens = encode(passage)
        if len(tokens) >= body:
            windows.append(tokens[:body])
            tokens = tokens[body:]
        tails[position] = tokens
        if len(windows) == count:
            break
    spare = [token for position in sorted(tails) for token in tails[position]]
    found = len(windows) * body + len(spare)
    if found < count * body:
        raise TooLittleText(found)
    windows += [spare[i * body : (i + 1) * body] for i in range(count - len(windows))]
    return with_bos(np.array(windows, dtype=np.int32), bos)


def with_bos(windows: np.ndarray, bos: int | None) -> np.ndarray:
    return windows if bos is None else np.insert(windows, 0, bos, axis=1)


def passages(pieces: Iterable[str], size: int) -> Iterator[str]:
    """Runs of about `size` characters, cut before a space where there is one."""
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > size:
            space = pending.rfind(" ", start + size // 2, start + size)
            stop = space if space > 0 else start + size
            yield pending[start:stop]
            start = stop
        pending = pending[start:]
    if pending:
        yield pending


def spread(tokens: np.ndarray, bos: int | None, count: int, length: int) -> np.ndarray:
    """Up to `count` windows, evenly spaced, each with one more token to predict."""
    body = length + 1 - (bos is not None)
    count = min(count, len(tokens) // body)
    starts = np.linspace(0, len(tokens) - body, count).astype(int)
    return with_bos(tokens[starts[:, None] + np.arange(body)].astype(np.int32), bos)


def consecutive(tokens: np.ndarray, count: int | None, length: int) -> np.ndarray:
    """The text cut end to end, less its last part-window; or `count` of those, evenly spaced."""
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    if count is None or count >= len(whole):
        return whole
    return np.asarray(whole[np.linspace(0, len(whole) - 1, count).astype(int)])


def shares(weights: Sequence[float], count: int) -> list[int]:
    """Whole numbers that sum to `count`, each within one of its exact share."""
    exact = np.array(weights) * count / sum(weights)
    whole = exact.astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: count - whole.sum()]] += 1
    return list(whole.tolist())


def interleave(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Any run of the result, such as the held-out windows at its end, is a like mix."""
    places = np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts])
    return np.concatenate(parts)[np.argsort(places, kind="stable")]
