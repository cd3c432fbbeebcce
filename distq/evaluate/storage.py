"""What a checkpoint spends on each layer."""

import math
from dataclasses import dataclass

from distq.cluster import Cluster
from distq.methods.weights import Weights
from distq.sources.folder import ModelFolder
from distq.sources.headers import Tensor, read_header
from distq.tracing.model import TracedModel


@dataclass(frozen=True)
class StoredLayer:
    """name: within its block, if it has one. group_size: None if it has no groups."""

    block: int | None
    name: str
    bits: int
    group_size: int | None


class Storage:
    """Filled in as a checkpoint's parts are read. size_bytes counts a vision tower too."""

    def __init__(self, model: TracedModel, cluster: Cluster) -> None:
        self._network = model.network
        self._tensors = cluster.lead(lambda: _tensors(model.folder))
        self._language_bytes = 0
        self.size_bytes = sum(tensor.nbytes for tensor in self._tensors.values())
        self.layers: list[StoredLayer] = []

    def count(self, stored: Weights) -> Weights:
        self._language_bytes += sum(array.nbytes for array in stored.values())
        packed = self._network.precisions_in(stored)
        for path, layer in self._network.layers.items():
            if (weight := stored.get(f"{path}.weight")) is None:
                continue
            bits, group_size = 8 * weight.itemsize, None
            codes, scales = (self._tensors.get(f"{path}.{leaf}") for leaf in ("weight", "scales"))
            if path in packed:
                bits, group_size = packed[path].bits, packed[path].group_size
            elif codes and codes.dtype in ("U32", "F8_E4M3"):  # small floats, expanded when read
                self._language_bytes += codes.nbytes - weight.nbytes
                bits = 8 * codes.nbytes // math.prod(layer.shape)
                if scales:
                    self._language_bytes += scales.nbytes
                    group_size = layer.shape[-1] // scales.shape[-1]
            name = self._network.local_name(path)
            self.layers.append(StoredLayer(layer.part, name, bits, group_size))
        return stored

    @property
    def bits_per_weight(self) -> float:
        return float(8 * self._language_bytes / self._network.weight_count)


def stored_layers(folder: ModelFolder, trusted: bool) -> list[StoredLayer]:
    checkpoint = TracedModel(folder, trusted, Cluster())
    storage = Storage(checkpoint, Cluster())
    for part in (None, *range(checkpoint.network.depth)):
        storage.count(checkpoint.read(part))
    return storage.layers


def _tensors(folder: ModelFolder) -> dict[str, Tensor]:
    headers = map(read_header, folder.weight_files())
    return {name: tensor for header in headers for name, tensor in header.tensors.items()}
