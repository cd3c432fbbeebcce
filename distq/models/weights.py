"""A model's weight files, as arrays under the names that mlx-lm gives them."""

from dataclasses import dataclass

import mlx.core as mx

from distq.errors import DistqError, first_line
from distq.methods.draft import Weights
from distq.models.folder import WEIGHT_FILES, ModelFolder
from distq.models.network import Network


@dataclass(frozen=True)
class WeightFiles:
    """Rank 0 alone uses this."""

    folder: ModelFolder
    network: Network

    def fetch(self) -> str:
        """Download the weights and check their names and shapes. Returns their main dtype."""
        self.folder.fetch_weights()
        stored = self.open()
        packed = {name.removesuffix(".scales") for name in stored if name.endswith(".scales")}
        if any(f"{path}.biases" not in stored for path in packed & self.network.layers.keys()):
            raise DistqError(
                f"{self.folder.name} is not in MLX's affine format, the one that distq reads. "
                "Give an affine or unquantized checkpoint."
            )
        found = {name: a.shape for name, a in stored.items()}
        for path in packed & self.network.layers.keys():
            del found[f"{path}.scales"], found[f"{path}.biases"]
        found |= {name: a.shape for name, a in self.network.expand(stored).items()}
        expected = self.network.shapes
        for problem, names in (
            ("missing", expected.keys() - found.keys()),
            ("surplus", found.keys() - expected.keys()),
            ("misshapen", {name for name in found if found[name] != expected.get(name)}),
        ):
            if names:
                raise DistqError(
                    f"{self.folder.name} does not match its config.json: {len(names)} {problem} "
                    f"weights, such as {min(names)}. Download it again, or check that "
                    "mlx_lm.generate can run it."
                )
        floats = [a for a in stored.values() if mx.issubdtype(a.dtype, mx.floating)]
        return str(max(floats, key=lambda a: a.size).dtype).split(".")[-1]

    def open(self) -> Weights:
        """Lazy arrays. They are opened anew each time, so none outlives its use."""
        files = sorted(self.folder.path.glob(WEIGHT_FILES))
        if not files:
            raise DistqError(
                f"{self.folder.name} has no {WEIGHT_FILES} files. distq reads neither pickles "
                "nor GGUF: give a safetensors release of the model."
            )
        arrays: Weights = {}
        for file in files:
            try:
                arrays.update(mx.load(str(file)))  # type: ignore[arg-type]
            except (RuntimeError, ValueError) as error:
                raise DistqError(
                    f"{file} is damaged: {first_line(error)}. Download it again."
                ) from error
        sanitize = getattr(self.network.model, "sanitize", None)
        return sanitize(arrays) if sanitize else arrays
