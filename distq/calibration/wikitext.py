"""WikiText-2 (Merity et al., 2016), which is small enough to keep in the `datasets` cache."""

import contextlib
from collections.abc import Iterator

from distq.calibration import hub
from distq.errors import first_line

DATASET, CONFIG = "Salesforce/wikitext", "wikitext-2-raw-v1"


def read_split(split: str) -> str:
    """The split's lines, joined as the quantization papers join them."""
    datasets = hub.library()
    # Offline, datasets still finds a cached copy.
    with _offline() if hub.obstacle(DATASET) else contextlib.nullcontext():
        try:
            rows = datasets.load_dataset(DATASET, CONFIG, split=split)
        except (OSError, ValueError) as error:
            raise hub.Unreachable(DATASET, first_line(error)) from error
    return "\n\n".join(rows["text"])


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    from datasets import config

    before, config.HF_HUB_OFFLINE = config.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE = before
