"""What tells one source model from another."""

import hashlib
import json

from distq.sources.folder import TEMPLATE_FILES, ModelFolder

_SAMPLES, _SAMPLE_BYTES = 512, 2**14


def identity(folder: ModelFolder) -> dict[str, str]:
    """By the setting that chose it, what the contents are."""
    found = {"model": f"revision {folder.revision or folder_digest(folder)}"}
    return found | ({"adapter_path": folder.adapter.digest} if folder.adapter else {})


def template_digest(folder: ModelFolder) -> str:
    """Of the chat templates that have files of their own."""
    files = sorted(
        f for name in (*TEMPLATE_FILES, "chat_template.json") for f in folder.path.glob(name)
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def folder_digest(folder: ModelFolder) -> str:
    """Of the config, the tokenizer, and samples of the weights: reading all would take minutes."""
    config = json.loads((folder.path / "config.json").read_bytes())
    found = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    named = [*folder.path.glob("model*.safetensors"), *folder.path.glob("tokenizer*")]
    for path in sorted({*named, *folder.weight_files()}):
        size = path.stat().st_size
        found.update(f"{path.name} {size}".encode())
        if path.is_file():
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(offset)
                    found.update(file.read(_SAMPLE_BYTES))
    return found.hexdigest()[:16]
