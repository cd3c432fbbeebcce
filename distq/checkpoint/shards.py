"""Write safetensors shards and their index, one array at a time.

The libraries that write this format want a whole shard in memory. Here room is left for the
header, which the format lets end in spaces, and it is filled in once the data is known.
"""

import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from distq.backend.device import dtype_name
from distq.cluster.wire import octets
from distq.errors import DistqError
from distq.methods.weights import Weights
from distq.sources.headers import INDEX_NAME, read_header

SHARD_BYTES = 2**32
_HEADER_BYTES = 2**17
_KINDS = {"bfloat": "BF", "float": "F", "uint": "U", "int": "I", "bool": "BOOL"}


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self.entries: dict[str, dict[str, Any]] = {}
        self._header_size = 64
        path.write_bytes(bytes(8 + _HEADER_BYTES))

    def add(self, name: str, array: mx.array) -> bool:
        """False if the shard is full."""
        kind = dtype_name(array.dtype).rstrip("0123456789")
        entry = {
            "dtype": dtype_name(array.dtype).replace(kind, _KINDS[kind]),
            "shape": list(array.shape),
            "data_offsets": [self.size, self.size + array.nbytes],
        }
        header_size = self._header_size + len(json.dumps({name: entry}))
        if self.entries and (self.size + array.nbytes > SHARD_BYTES or header_size > _HEADER_BYTES):
            return False
        with self.path.open("ab") as file:
            file.write(octets(array).data)
        self.entries[name], self._header_size = entry, header_size
        self.size += array.nbytes
        return True

    def finish(self, name: str, layout: str) -> None:
        """Write the header, rename the file, and read the header back."""
        header = json.dumps({"__metadata__": {"format": layout}} | self.entries).encode()
        with self.path.open("r+b") as file:
            file.write(struct.pack("<Q", _HEADER_BYTES) + header.ljust(_HEADER_BYTES))
        self.path = self.path.rename(self.path.with_name(name))
        shapes = {key: list(t.shape) for key, t in read_header(self.path).tensors.items()}
        if shapes != {key: entry["shape"] for key, entry in self.entries.items()}:
            raise DistqError(f"{self.path} does not read back as it was written. Check the disk.")


def write_weights(folder: Path, parts: Iterable[Weights], layout: str = "mlx") -> int:
    """Uses up the parts. Returns the arrays' bytes. layout: whose names they have, mlx or pt."""
    shards = [_Shard(folder / "0.safetensors")]
    for part in parts:
        for name in sorted(part):
            array = part.pop(name)
            while not shards[-1].add(name, array):
                shards.append(_Shard(folder / f"{len(shards)}.safetensors"))
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        shard.finish(f"model{suffix}.safetensors", layout)
    total = sum(shard.size for shard in shards)
    weight_map = {name: shard.path.name for shard in shards for name in shard.entries}
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    (folder / INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
    return total
