"""Which of a model's files hold its weights."""

import fnmatch
import re
from collections.abc import Collection
from pathlib import Path

from distq.errors import DistqError
from distq.sources.headers import INDEX_NAME, read_index

# Without an index, the first of these that matches any file holds.
_PATTERNS = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model*.safetensors",
    "weights*.safetensors",
    "pytorch_model*.safetensors",
)
_NUMBERED = re.compile(r"-\d+-of-(\d+)\.safetensors$")
_OTHER_FORMATS = (
    ((".gguf",), "GGUF files, which are already converted", "Give the model they were made from."),
    (
        (".bin", ".pt", ".pth", ".ckpt"),
        "pickles, which distq never loads as they can run code",
        "Give a safetensors release of the model, or save one with transformers.",
    ),
)


def files_in(folder: Path) -> set[str]:
    """The folder's files, with those that its index lists in sub-folders."""
    names = {file.name for file in folder.iterdir()} | set((read_index(folder) or {}).values())
    return {name for name in names if (folder / name).is_file()}


def choose(model: str, folder: Path, files: Collection[str]) -> list[str]:
    """Those of `files` that hold the weights. Only the index is read from `folder`."""
    listed = set((read_index(folder) or {}).values())
    unlisted = next(filter(None, (fnmatch.filter(files, p) for p in _PATTERNS)), [])
    # Converters leave the index of the model that they read, which then lists no file here.
    if not listed.isdisjoint(files) or (listed and not unlisted):
        if absent := listed - set(files):
            raise DistqError(
                f"{model} lacks {len(absent)} of the {len(listed)} shards that {INDEX_NAME} "
                f"lists, such as {min(absent)}. Download or copy it again."
            )
        return sorted(listed)
    if not unlisted:
        raise refusal(model, files) or DistqError(
            f"{model} has no model*.safetensors or weights*.safetensors files. "
            "Give a safetensors release of the model."
        )
    counts = {int(found[1]) for name in unlisted if (found := _NUMBERED.search(name))}
    if len(counts) == 1 and len(unlisted) < (count := counts.pop()):
        raise DistqError(
            f"{model} has only {len(unlisted)} of its {count} shards. Download or copy it again."
        )
    return sorted(unlisted)


def refusal(model: str, files: Collection[str]) -> DistqError | None:
    """Why these files are no model for distq, if they are one in another format."""
    if "adapter_config.json" in files:
        return DistqError(
            f"{model} is an adapter. Give its base model, and the adapter as --adapter-path."
        )
    if not any(name.endswith(".safetensors") for name in files):
        for suffixes, what, remedy in _OTHER_FORMATS:
            if any(name.endswith(suffixes) for name in files):
                return DistqError(f"{model} has its weights only as {what}. {remedy}")
    return None
