"""Share windows among sources by weight, and put them in one order."""

from collections.abc import Sequence

import numpy as np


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
