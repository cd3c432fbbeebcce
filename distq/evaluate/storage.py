"""What a checkpoint spends on each layer."""

from dataclasses import dataclass, field

from distq.methods.draft import Weights
from distq.models.network import Network


@dataclass(frozen=True)
class StoredLayer:
    """name: within its block, if it has one. group_size: None if it is not quantized."""

    block: int | None
    name: str
    bits: int
    group_size: int | None


@dataclass
class Storage:
    """Filled in as a checkpoint's parts are read."""

    network: Network
    size_bytes: int = 0
    layers: list[StoredLayer] = field(default_factory=list)

    def count(self, stored: Weights) -> Weights:
        self.size_bytes += sum(array.nbytes for array in stored.values())
        packed = self.network.precisions_in(stored)
        for path, layer in self.network.layers.items():
            place = layer.part, self.network.local_name(path)
            if path in packed:
                self.layers.append(StoredLayer(*place, packed[path].bits, packed[path].group_size))
            elif f"{path}.weight" in stored:
                self.layers.append(StoredLayer(*place, 8 * stored[f"{path}.weight"].itemsize, None))
        return stored

    @property
    def bits_per_weight(self) -> float:
        return float(8 * self.size_bytes / self.network.weight_count)
