"""Build a model's structure on every rank, and hand its weights out from rank 0, part by part."""

from distq.cluster import Cluster
from distq.errors import DistqError
from distq.methods.draft import Weights
from distq.models.folder import ModelFolder
from distq.models.loading import build, custom_code
from distq.models.network import Network, Part
from distq.models.weights import WeightFiles


class SharedModel:
    """A model whose files only rank 0 needs."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, cluster: Cluster) -> None:
        self.folder = folder
        self._cluster = cluster
        code = cluster.lead(lambda: custom_code(folder, trust_remote_code))
        model = build(folder, code)
        if not getattr(model, "layers", None):
            raise DistqError(f"{folder.name} has no stack of blocks. Give a causal language model.")
        self.network = Network(model)
        self.files = WeightFiles(folder, self.network)

    def fetch(self) -> str:
        """Download the weights and check their names and shapes. Returns their main dtype."""
        return self._cluster.lead(self.files.fetch)

    def read(self, part: Part) -> Weights:
        """One part's arrays as they are stored, on every rank."""

        def of_part() -> Weights:
            arrays = self.files.open()
            return {name: a for name, a in arrays.items() if self.network.part_of(name) == part}

        return self._cluster.lead_arrays(of_part)
