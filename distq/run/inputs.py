"""What a checkpoint took from each of its source's files, so that a change to any one shows."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from distq.checkpoint import card
from distq.checkpoint.provenance import Provenance
from distq.sources import companions
from distq.sources.folder import ModelFolder
from distq.sources.identity import sha256_of


def digests(folder: ModelFolder, copies: Mapping[str, bytes]) -> dict[str, str]:
    """By file. It reads a local source's weights in full; on the hub, the revision pins them."""
    terms = json.dumps(card.inherited(folder), sort_keys=True, default=str).encode()
    small = {**copies, card.FILE_NAME: terms}
    weights = [] if folder.revision else folder.stored_files()
    return {name: hashlib.sha256(content).hexdigest() for name, content in small.items()} | {
        str(file.relative_to(folder.path)): sha256_of(file) for file in weights
    }


def first_changed(
    made: Provenance, output: Path, folder: ModelFolder, copies: Mapping[str, bytes]
) -> str | None:
    """A file of the source that is not what it was when the checkpoint was made."""
    if made.inputs is None:  # an earlier release kept no digests, so its copies must tell
        held = {n: companions.public_bytes(output / n) for n in copies if (output / n).is_file()}
        return next((name for name in copies if held.get(name) != copies[name]), None)
    changed = digests(folder, copies).items() ^ made.inputs.items()
    return min(changed)[0] if changed else None
