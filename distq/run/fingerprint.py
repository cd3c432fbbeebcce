"""All that shapes a job's result: the model's revision, the data, and the settings.

It holds the values in effect. Those that the user left to distq are listed under "derived", and
a job that has begun keeps them, whatever a later release would choose.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from distq.calibration.corpus import window_length
from distq.calibration.locating import data_identity, dataset_folder, spelled
from distq.checkpoint import swift
from distq.errors import DistqError
from distq.events import Info, Listener
from distq.plan import text
from distq.settings import QuantizeSettings, flag
from distq.settings.data import DataSettings
from distq.settings.gates import GateSettings
from distq.settings.quantize import DEFAULT_LENGTH
from distq.sources import few_bits
from distq.sources.folder import ModelFolder
from distq.sources.identity import identity, template_digest, tokenizer_digest
from distq.tracing.model import TracedModel

Fingerprint = dict[str, Any]

NO_EFFECT = (
    *("mlx_path", "overwrite", "restart", "trust_remote_code", "revision", "dry_run"),
    *("max_memory", "work_dir", "backend", "shares", "allow_misreading", "plan_for"),
    *("upload_repo", "public"),
    *(field.name for field in dataclasses.fields(GateSettings)),
)
# Digests that a fingerprint may lack, as its release took none.
_OF_THE_SOURCE = {"chat_template": "chat template", "tokenizer": "tokenizer or code"}

# The first format held only what was given, and each preset's stages. These are those of its
# releases, by the stage; any other value came from a flag.
_FIRST_PRESETS = {
    **dict.fromkeys(("awq", "range_search", "compensation", "correction"), ({0}, {1}, {1}, {1})),
    "sensitivity": ({0}, {0}, {1}, {1}),
    "anneal_steps": ({0}, {0}, {0}, {0, 24}),
    "tesseraq_steps": ({0}, {0}, {16, 32}, {16, 64}),
    "distill_steps": ({0}, {0}, {0}, {24, 48}),
}
_TABLES = ("embed_bits", "embed_group_size", "head_bits", "head_group_size")
_DERIVED = ("num_samples", "group_size", *_TABLES)
_FIRST_UNSET = (*_TABLES, "sequence_length")


def fingerprint(
    settings: QuantizeSettings, folder: ModelFolder, copies: Mapping[str, bytes]
) -> Fingerprint:
    """Contents stand in for paths, so files may move between two runs of a job.

    copies: the source's `companions`.
    """
    job = {k: v for k, v in dataclasses.asdict(settings).items() if k not in NO_EFFECT}
    # What a later release has added counts only where it is used.
    job |= {"mode": None} if settings.mode == "affine" else {}
    job |= {"context": None} if settings.fit is None else {}
    effective = _effective(settings, folder)
    derived = [name for name in dict.fromkeys([*effective, *_DERIVED]) if job[name] is None]
    derived += ["parallel"] * (settings.parallel == "auto")
    job |= effective | {"data": data_identity(settings), "derived": derived}
    try:
        job |= identity(folder) | {"chat_template": template_digest(folder)}
        job["tokenizer"] = tokenizer_digest(copies)
    except OSError as error:
        raise DistqError(
            f"Cannot read {error.filename}: {error.strerror}. Check that it exists, and its "
            "permissions."
        ) from error
    return dict(json.loads(json.dumps({k: v for k, v in job.items() if v not in (None, ())})))


def _effective(settings: QuantizeSettings, folder: ModelFolder) -> dict[str, Any]:
    """The settings that distq may derive. A size target leaves the tables' precisions open."""
    settings = swift.with_defaults(settings, folder)
    length = window_length(folder, settings.sequence_length, DEFAULT_LENGTH)
    # What --time chooses is kept with the text.
    found = ({} if settings.time else dataclasses.asdict(settings.recipe)) | {
        "sequence_length": length
    }
    found["uniform"] = not settings.allocates
    found |= {} if settings.allocates else {"group_size": settings.usual_group_size}
    if exact := few_bits.promised(folder.config, folder.quantization):
        found["keep_mxfp4"] = settings.keeps(exact.bits) and folder.adapter is None
    for table, precision in (
        ("embed", settings.embed_precision),
        ("head", settings.head_precision),
    ):
        for key, value in (("bits", precision.bits), ("group_size", precision.group_size)):
            follows_head = folder.ties_head and getattr(settings, f"head_{key}")
            if not (settings.allocates or (table == "embed" and follows_head)):
                found[f"{table}_{key}"] = value
    return found


def upgraded(job: Fingerprint, embed_bits: int | None = None) -> Fingerprint:
    """A fingerprint of any release, in today's form. embed_bits: that release's default."""
    job = job if "derived" in job else _with_derived(job, embed_bits)
    if "uniform" in job:
        return job
    # Until then these were not derived, and every layer had the same bits.
    former = {"num_samples": 128, "group_size": 64}
    derived = [*job["derived"], *(name for name, was in former.items() if job.get(name) == was)]
    is_uniform = not job.keys() & {"target_bits", "target_size", "fit"}
    return job | {"uniform": is_uniform, "derived": [*derived, "uniform"]}


def _with_derived(job: Fingerprint, embed_bits: int | None) -> Fingerprint:
    preset = ("nearest", "fast", "balanced", "best").index(job["preset"])
    stages = {stage: job.get(stage, 0 if "steps" in stage else False) for stage in _FIRST_PRESETS}
    derived = [stage for stage, on in stages.items() if on in _FIRST_PRESETS[stage][preset]]
    derived += [name for name in (*_FIRST_UNSET, "parallel") if name not in job]
    bits = job.get("embed_bits", embed_bits)
    tables = {"embed_bits": bits, "head_bits": bits} if bits else {}
    return tables | stages | job | {"derived": derived}


def with_data_by_contents(job: Fingerprint, settings: QuantizeSettings) -> Fingerprint:
    """Up to version 3 of distq.json, `--data hf:FOLDER` was known by its path."""
    data = job.get("data")
    for source in filter(dataset_folder, settings.sources if data else ()):
        entry = spelled(source, source.name)
        data = str(data).replace(entry, str(data_identity(DataSettings(data=entry))))
    return job | ({"data": data} if data else {})


def digest(job: Fingerprint) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def difference(stored: Fingerprint, now: Fingerprint) -> str | None:
    """The first setting that differs, in words. One that a release lacked was off."""
    for name, what in _OF_THE_SOURCE.items():
        if stored.get(name, now[name]) != now[name]:
            return f"the source's {what} has changed"
    for name in now | stored:
        left_open = name in now["derived"] and (name in stored["derived"] or name not in stored)
        was, wanted = (job.get(name) or "off or unset" for job in (stored, now))
        if was != wanted and not left_open and name not in ("derived", "parallel", *_OF_THE_SOURCE):
            return f"{flag(name)} was {was}, and is now {wanted}"
    return None


def as_begun(
    settings: QuantizeSettings, job: Fingerprint, source: TracedModel, report: Listener
) -> QuantizeSettings:
    """Return the settings with the defaults that held when the job began, if they have changed."""
    kept = {}
    if job["uniform"] and swift.with_defaults(settings, source.folder).allocates:
        report(
            Info("Every layer keeps the same bits, as this job began; the default now mixes them.")
        )
        settings = dataclasses.replace(settings, uniform=True)
    settings = text.resolved(settings, source)
    windows = {"num_samples": settings.num_samples} if settings.num_samples else {}
    for name, value in (_effective(settings, source.folder) | windows).items():
        # A stage that the job does not name came with a later release.
        was = job.get(
            name, type(value)() if hasattr(settings.recipe, name) or name == "keep_mxfp4" else value
        )
        if was != value:
            kept[name] = was
            report(
                Info(f"{flag(name)} stays {was}, as this job began; the default is now {value}.")
            )
    return dataclasses.replace(settings, **kept)
