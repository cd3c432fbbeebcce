"""What tells one source model from another."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from distq.sources import companions
from distq.sources.folder import ModelFolder
from distq.sources.mistral import PARAMS_FILE
from distq.sources.tokenizer import GENERATION_FILE

_SAMPLES, _SAMPLE_BYTES = 512, 2**14


def identity(folder: ModelFolder) -> dict[str, str]:
    """Digests of the model and the adapter, each under the setting that names it."""
    found = {"model": f"revision {folder.revision or folder_digest(folder)}"}
    return found | ({"adapter_path": folder.adapter.digest} if folder.adapter else {})


def template_digest(folder: ModelFolder) -> str:
    """Of the chat templates that have files of their own."""
    patterns = ("*.jinja", "additional_chat_templates/*.jinja", "chat_template.json")
    files = sorted(file for pattern in patterns for file in folder.path.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def tokenizer_digest(copies: Mapping[str, bytes]) -> str:
    """Of those of a source's `companions` on which a job's tokens or its model's code depend."""
    found = hashlib.sha256()
    for name, content in copies.items():
        if name not in companions.PROCESSOR_FILES and name != GENERATION_FILE:
            found.update(b"" if companions.is_licence(name) else name.encode() + content)
    return found.hexdigest()[:16]


def sha256_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def folder_digest(folder: ModelFolder) -> str:
    """Of the config, the tokenizer, and samples of the weights: reading all would take minutes."""
    files = (folder.path / name for name in ("config.json", PARAMS_FILE))
    config = json.loads(next(filter(Path.exists, files)).read_bytes())
    found = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    named = [*folder.path.glob("model*.safetensors"), *folder.path.glob("tokenizer*")]
    for path in sorted({*named, *folder.stored_files()}):
        size = path.stat().st_size
        found.update(f"{path.name} {size}".encode())
        if path.is_file():
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()[:16]
