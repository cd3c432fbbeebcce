"""Which of a model's files hold its weights: those that transformers would load."""

import contextlib
import fnmatch
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from distq.errors import DistqError
from distq.sources.config import Config
from distq.sources.headers import INDEX_NAME, read_index
from distq.sources.pickles import require_torch

NAMING_KEY = "transformers_weights"  # of a config that names its weights, or their index
_SINGLE = "model.safetensors"
_PICKLES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_PICKLE_SHARDS = "pytorch_model*.bin"
# Names that only other tools read. The first of these that matches any file holds.
_PATTERNS = (
    "model-*-of-*.safetensors",
    "model*.safetensors",
    "weights*.safetensors",
    "pytorch_model*.safetensors",
    "consolidated*.safetensors",
)
_NUMBERED = re.compile(r"-\d+-of-(\d+)\.(safetensors|bin)$")
_OTHER_FORMATS = (
    ((".gguf",), "GGUF files, which are already converted", "Give the model they were made from."),
    (
        (".bin", ".pt", ".pth", ".ckpt"),
        "pickles that are not transformers' pytorch_model.bin",
        "Give a release of the model in transformers' format.",
    ),
)


def files_in(folder: Path, config: Config) -> set[str]:
    """The folder's files, with those in sub-folders that its config or its index names."""
    names = {file.name for file in folder.iterdir()} | {_named(config) or _SINGLE}
    names = {name for name in names if (folder / name).is_file()}
    listed = (index_in_use(folder, names, config) or {}).values()
    return names | {name for name in set(listed) if (folder / name).is_file()}


def index_in_use(folder: Path, files: Collection[str], config: Config) -> dict[str, str] | None:
    """By tensor, its shard. A single file holds over an index, which a later save leaves stale."""
    if named := _named(config):
        return read_index(folder, named) if named.endswith(".index.json") else None
    if _SINGLE not in files:
        return read_index(folder)
    with contextlib.suppress(DistqError):
        if _SINGLE in (index := read_index(folder) or {}).values():  # with a draft head, say
            return index
    return None


def choose(model: str, folder: Path, files: Collection[str], config: Config) -> list[str]:
    """Those of `files` that hold the weights. Only the index is read from `folder`."""
    named = _named(config)
    if named and named not in files:
        raise DistqError(
            f"{model} lacks {named}, which its config.json names as {NAMING_KEY}. Restore that "
            "file, or remove the key."
        )
    listed = set((index_in_use(folder, files, config) or {}).values())
    if not listed and (single := named or _SINGLE) in files and single.endswith(".safetensors"):
        return [single]
    unlisted = next(filter(None, (fnmatch.filter(files, p) for p in _PATTERNS)), [])
    # Converters leave the index of the model that they read, which then lists no file here.
    if named or not listed.isdisjoint(files) or (listed and not unlisted):
        if absent := listed - set(files):
            raise DistqError(
                f"{model} lacks {len(absent)} of the {len(listed)} shards that "
                f"{named or INDEX_NAME} lists, such as {min(absent)}. Download or copy it again."
            )
        return sorted(listed)
    # In a release, both are the same model. In someone's working folder, either may be stale.
    if unlisted and Path(model).is_dir() and (pickles := _PICKLES.intersection(files)):
        raise DistqError(
            f"transformers would load {min(pickles)} from {model}, and not {min(unlisted)}. If "
            "they hold the same model, move the first away. If not, save it with transformers, "
            "and give that folder."
        )
    if not unlisted and (unlisted := fnmatch.filter(files, _PICKLE_SHARDS)):
        require_torch(model)
        unlisted = ["pytorch_model.bin"] if "pytorch_model.bin" in files else unlisted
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


def _named(config: Config) -> str | None:
    if (named := config.get(NAMING_KEY)) is None:
        return None
    path = PurePosixPath(str(named))
    is_inside = not path.is_absolute() and ".." not in path.parts
    if not (is_inside and path.name.endswith((".safetensors", ".safetensors.index.json"))):
        raise DistqError(
            f"config.json gives {NAMING_KEY} as {named}, which is no safetensors file or index "
            "inside the model's folder. Correct that key, or remove it."
        )
    return str(path)
