"""Refuse a job that does not fit on rank 0, and name only remedies that would."""

import math
from collections.abc import Callable
from dataclasses import replace

from distq.backend import device
from distq.errors import DistqError
from distq.events import amount
from distq.generate.self_text import COPY_BITS, copy_bytes
from distq.plan import memory, sharing
from distq.plan.machines import Machine
from distq.plan.work import Work
from distq.settings import QuantizeSettings
from distq.tracing.window import Peaks

# Before the text is read and a window is measured, a remedy must leave room for what they may add.
_READING_TEXT, _UNMEASURED = 100_000_000, 4
_MARGIN = 1.05


def require_room(
    work: Work,
    lead: Machine,
    settings: QuantizeSettings,
    describe: Callable[[QuantizeSettings], Work],
) -> None:
    """describe: the work of other settings."""
    if work.largest_array > lead.largest_array:
        raise DistqError(
            f"One array of this model takes {amount(work.largest_array)}, and rank 0's GPU holds "
            f"at most {amount(lead.largest_array)} in one. Make a larger machine the first."
        )
    if settings.samples_the_model and work.window is None:
        _require_room_to_sample(work, lead)
    if (spare := sharing.spare_on(lead, work)) >= 0:
        return
    others = {f"--preset {name}": replace(settings, preset=name) for name in ("fast", "nearest")}
    for length in (n for n in (2048, 1024, 512, 256) if n < work.length):
        others[f"--sequence-length {length}"] = replace(settings, sequence_length=length)
    fitting: dict[str, str] = {}  # by flag, its mildest value
    for words, other in others.items():
        if _ample(describe(other), work, lead) <= lead.memory:
            fitting.setdefault(words.split()[0], words)
    lighter = f" Or pass {', or '.join(fitting.values())}." * bool(fitting)
    ample = math.ceil(_ample(work, work, lead) / 1e6)
    raise DistqError(
        f"This job needs {amount(lead.memory - spare)} of memory on rank 0, which may use "
        f"{amount(lead.memory)}. Give it --max-memory {ample}MB "
        f"on a machine that has so much free.{lighter}"
    )


def _ample(work: Work, asked: Work, lead: Machine) -> int:
    """A limit under which `work` will run, given what has been measured of the job `asked`."""
    if asked.window is None:
        outputs = memory.window_of(work)
        window = Peaks(_UNMEASURED * outputs.forward, _UNMEASURED * outputs.backward)
        lead = replace(lead, resident=lead.resident + _READING_TEXT)
    else:
        share = work.length / asked.length
        window = Peaks(int(asked.window.forward * share), int(asked.window.backward * share))
    needed = lead.memory - sharing.spare_on(lead, replace(work, window=window))
    return int(_MARGIN * (needed + device.cache_bytes(needed)))


def _require_room_to_sample(work: Work, lead: Machine) -> None:
    needed = copy_bytes(work.weights) + sharing.overhead(lead)
    if needed > lead.memory:
        raise DistqError(
            f"--data self needs a {COPY_BITS[-1]}-bit copy of the source, and so {amount(needed)} "
            f"of memory on rank 0, which may use {amount(lead.memory)}. Give --data a file or "
            "a dataset."
        )
