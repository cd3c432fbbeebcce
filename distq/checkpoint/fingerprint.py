"""All that shapes a job's result: the model's revision, the data, and the settings."""

import dataclasses
import hashlib
import json
from typing import Any

from distq.errors import DistqError
from distq.models.folder import ModelFolder
from distq.models.identity import identity
from distq.settings import QuantizeSettings, flag
from distq.settings.gates import GateSettings

Fingerprint = dict[str, Any]

_NO_EFFECT = (
    "mlx_path",
    "overwrite",
    "restart",
    "trust_remote_code",
    "revision",
    "dry_run",
    "max_memory",
    "work_dir",
    "backend",
    "shares",
    "parallel",
)


def fingerprint(settings: QuantizeSettings, folder: ModelFolder, data: str | None) -> Fingerprint:
    """Contents stand in for paths, so files may move between two runs of a job.

    data: as `distq.calibration.sources.data_identity` gives it.
    """
    job = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _NO_EFFECT}
    for field in dataclasses.fields(GateSettings):
        del job[field.name]
    job |= dataclasses.asdict(settings.recipe) | {"data": data}
    try:
        job |= identity(folder)
    except OSError as error:
        raise DistqError(
            f"Cannot read {error.filename}: {error.strerror}. Check that it exists, and its "
            "permissions."
        ) from error
    # Without the settings that are off, a later release can add one and still resume this job.
    return dict(json.loads(json.dumps({name: value for name, value in job.items() if value})))


def digest(job: Fingerprint) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def difference(stored: Fingerprint, now: Fingerprint) -> str | None:
    """The first setting that differs, in words."""
    for name in now | stored:
        was, wanted = (job.get(name, "off or unset") for job in (stored, now))
        if was != wanted:
            return f"{flag(name)} was {was}, and is now {wanted}"
    return None
