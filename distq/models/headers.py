"""What safetensors files and their index say of themselves, without reading any weights."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from distq.errors import DistqError, first_line

INDEX_NAME = "model.safetensors.index.json"
_LARGEST_HEADER = 10**8  # the format's own limit
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Tensor:
    """dtype: as safetensors spells it, such as BF16."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_header(file: Path) -> Header:
    """Refuses a file that is shorter or longer than its header says."""
    try:
        size = file.stat().st_size
        with file.open("rb") as opened:
            start = opened.read(8)
            if start == b"version ":
                raise DistqError(f"{file} is a Git LFS pointer, not weights. Run: git lfs pull")
            length = int.from_bytes(start, "little")
            if length > min(size - 8, _LARGEST_HEADER):
                raise ValueError("it has no whole safetensors header")
            entries = json.loads(opened.read(length))
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors, promised = {}, 8 + length
        for name, entry in entries.items():
            begin, end = entry["data_offsets"]
            tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), end - begin)
            promised = max(promised, 8 + length + end)
        if promised != size:
            raise ValueError(f"it has {size:,} bytes, and its header promises {promised:,}")
    except OSError as error:
        raise DistqError(f"Cannot read {file}: {error.strerror}. {_AGAIN}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DistqError(f"{file} is damaged: {first_line(error)}. {_AGAIN}") from error
    return Header(tensors, metadata)


def read_index(folder: Path) -> dict[str, str] | None:
    """By tensor, its shard: always a safetensors file inside the folder. None without an index."""
    file = folder / INDEX_NAME
    if not file.exists():
        return None
    try:
        weight_map: dict[str, str] = json.loads(file.read_bytes())["weight_map"]
        shards = {shard: PurePosixPath(shard) for shard in set(weight_map.values())}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DistqError(f"{file} is damaged: it has no readable weight_map. {_AGAIN}") from error
    for shard, path in sorted(shards.items()):
        # Names are judged, not their targets: in the hub's cache every file is a link.
        if path.is_absolute() or ".." in path.parts:
            raise DistqError(
                f"{file} points outside the model, to {shard}. "
                "Put every shard in the model's folder, and list it by its name."
            )
        if path.suffix != ".safetensors":
            raise DistqError(
                f"{file} lists {shard}, which is no safetensors file. "
                "Give a safetensors release of the model."
            )
    return {name: str(shards[shard]) for name, shard in weight_map.items()}
