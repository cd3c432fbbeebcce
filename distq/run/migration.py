"""Bring a finished checkpoint of an earlier release up to today's rules on what may be published.

Up to version 3 of distq.json, a folder could hold local paths, marks of the calibration text, and
files of a training folder. The weights stay as they are.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from distq.checkpoint import card, places, writer
from distq.checkpoint.provenance import FORMAT_VERSION, read_provenance
from distq.run import inputs, log
from distq.run.fingerprint import upgraded, with_data_by_contents
from distq.settings import QuantizeSettings
from distq.sources import companions
from distq.sources.folder import ModelFolder
from distq.sources.headers import INDEX_NAME

_HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]* \(.*\)")


def upgrade(settings: QuantizeSettings, source: ModelFolder, output: Path) -> None:
    """On rank 0. The record goes last, so that a stop leaves the whole of it to be done again."""
    made = read_provenance(output)
    if made is None or made.format_version == FORMAT_VERSION:
        return
    log.keep_private(output, made)
    copies = companions.read(source, settings.trust_remote_code)
    for name in ("config.json", *copies):
        writer.rewrite(output / name, companions.public_bytes(output / name))

    report = made.report
    texts = [text for text in (report["calibration"], report["held_out"]) if text]
    paths = {part for text in texts for part in text["name"].split(" + ") if _is_path(part)}

    def public(text: str) -> str:
        for path in sorted(paths, key=len, reverse=True):
            text = text.replace(path, Path(path).name)
        return text

    def named(text: dict[str, Any] | None) -> dict[str, Any] | None:
        return text and text | {"name": public(text["name"])}

    if (file := output / card.FILE_NAME).exists():
        text = public(file.read_text("utf-8"))
        text = text.replace(f"unquantized, in `{places.OLD_DRAFT_FILE}`", card.DRAFT_FACT)
        writer.rewrite(file, text.encode())
    by_text = {public(kind): kl for kind, kl in report["quality"].get("kl_by_text", {}).items()}
    own = {"config.json", *made.shards, *copies} | {f.name for f in output.glob(INDEX_NAME)}
    replace(
        made,
        format_version=FORMAT_VERSION,
        job=with_data_by_contents(upgraded(made.job), settings),
        report=report
        | {key: named(report[key]) for key in ("calibration", "held_out")}
        | {"quality": report["quality"] | {"kl_by_text": by_text}},
        files=sorted(own),
        inputs=inputs.digests(source, copies),
    ).write(output)


def _is_path(name: str) -> bool:
    return "/" in name and not _HUB_DATASET.fullmatch(name)
