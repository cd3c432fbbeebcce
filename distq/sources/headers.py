"""What safetensors files and their index say of themselves, without reading any weights."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from distq.errors import DistqError, first_line

INDEX_NAME = "model.safetensors.index.json"
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Tensor:
    """dtype: as safetensors spells it, such as BF16."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # BOOL has none
        return math.prod(self.shape) * int(bits[0] if bits else 8) // 8


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_header(file: Path) -> Header:
    """Refuses a file that is shorter or longer than its header says."""
    try:
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            tensors = {n: Tensor(s.get_dtype(), tuple(s.get_shape())) for n, s in slices.items()}
            return Header(tensors, opened.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise DistqError(
            f"{file} is damaged or unreadable: {first_line(error)}. {_AGAIN} "
            "In a Git clone, run: git lfs pull"
        ) from error


def places_in(file: Path) -> Iterator[tuple[str, int, int]]:
    """Each tensor's name, start and size. They follow one another up to the file's end."""
    tensors = read_header(file).tensors
    start = file.stat().st_size - sum(tensor.nbytes for tensor in tensors.values())
    for name, tensor in tensors.items():
        yield name, start, tensor.nbytes
        start += tensor.nbytes


def load_unnamed(file: IO[bytes]) -> tuple[dict[str, mx.array], dict[str, str]]:
    """Arrays and metadata of an open file. They are lazy, which MLX allows only for a path."""
    file.seek(0)
    loaded: Any = mx.load(f"/dev/fd/{file.fileno()}", "safetensors", return_metadata=True)
    return loaded[0], loaded[1]


def read_index(folder: Path, index: str = INDEX_NAME) -> dict[str, str] | None:
    """By tensor, its shard: always a safetensors file inside the folder. None without an index."""
    file = folder / index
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
