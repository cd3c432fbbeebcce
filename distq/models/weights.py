"""A model's weight files, as arrays under the names that mlx-lm gives them."""

import mlx.core as mx

from distq.errors import DistqError
from distq.methods.draft import Weights, cast_floats
from distq.models import reading
from distq.models.folder import ModelFolder
from distq.models.headers import read_header
from distq.models.network import Network
from distq.models.vision import NoTower, Tower, find_tower


class WeightFiles:
    """Rank 0 alone uses this."""

    def __init__(self, folder: ModelFolder, network: Network) -> None:
        self.folder = folder
        self.network = network
        self._tower: Tower | None = None
        self._tower_unknown = folder.keeps_vision

    def fetch(self) -> str:
        """Download the weights and check their names and shapes. Returns their main dtype."""
        self.folder.fetch_weights()
        stored = self._with_spare_head()
        reading.drop_spare_head(stored, self.network.shapes)
        packed = {name.removesuffix(".scales") for name in stored if name.endswith(".scales")}
        found = {name: a.shape for name, a in stored.items()}
        for path in packed & self.network.layers.keys():
            if not {f"{path}.weight", f"{path}.biases"} <= stored.keys():
                raise reading.mismatch(self.folder, f"{path} lacks its weight or its biases")
            del found[f"{path}.scales"], found[f"{path}.biases"]
        found |= {name: a.shape for name, a in self.network.expand(stored).items()}
        reading.check(self.folder, found, self.network.shapes)
        for path in self.network.layers.keys() - packed:
            if not mx.issubdtype(stored[f"{path}.weight"].dtype, mx.floating):
                raise DistqError(
                    f"{self.folder.name} is already quantized: {path} holds integers. "
                    "Give the original model."
                )
        try:
            self.carried(self.folder.declared_dtype)
        except NoTower as reason:
            self._do_without_tower(reason)
        floats = [a for a in stored.values() if mx.issubdtype(a.dtype, mx.floating)]
        return str(max(floats, key=lambda a: a.size).dtype).split(".")[-1]

    def open(self) -> Weights:
        """Lazy arrays: floats, or MLX's affine format. Opened anew, so none outlives its use."""
        stored = self._with_spare_head()
        spare = reading.spare_head(stored, self.network.shapes)
        return {name: array for name, array in stored.items() if name not in spare}

    def stored_bytes(self) -> int:
        """Of all tensors as the files hold them, which `open` may expand or leave out."""
        headers = map(read_header, self.folder.weight_files())
        return sum(tensor.nbytes for header in headers for tensor in header.tensors.values())

    @property
    def tower(self) -> Tower | None:
        """Known before `fetch`, which may still find that the files hold none."""
        if self._tower_unknown:
            self._tower_unknown = False
            try:
                self._tower = find_tower(
                    self.folder.config, self.network.model, self.network.shapes
                )
            except NoTower as reason:
                self._do_without_tower(reason)
        return self._tower

    @property
    def copies(self) -> dict[str, str]:
        """By path, the layer that the output must store again under it, for mlx-vlm."""
        return self.tower.copies if self.tower else {}

    def carried(self, dtype: str) -> Weights:
        """What the output holds besides the language model. Lazy."""
        arrays = self.tower.open(self.folder) if self.tower else {}
        return {name: cast_floats(array, getattr(mx, dtype)) for name, array in arrays.items()}

    def carried_bytes(self, dtype: str | None = None) -> int:
        """The size of `carried`, which leaves out `copies`. Needs no download."""
        stored_as = getattr(mx, dtype or self.folder.declared_dtype)
        return self.tower.stored_bytes(stored_as) if self.tower else 0

    def _with_spare_head(self) -> Weights:
        return reading.language_weights(self.folder, self.network.model, self.network.shapes)

    def _do_without_tower(self, reason: NoTower) -> None:
        self._tower = None
        self.folder.remarks.append(
            f"Only the language model is kept, and the result takes no images: {reason}."
        )
