"""A model's weight files, as arrays under the names that mlx-lm gives them."""

import math
from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn

from distq.backend.device import dtype_name
from distq.errors import DistqError
from distq.methods.affine import rows_of
from distq.methods.weights import Weights, cast_floats, is_float
from distq.settings import Precision
from distq.sources import few_bits, reading
from distq.sources.drafts import is_draft
from distq.sources.folder import ModelFolder
from distq.sources.vision import NoTower, Tower, find_tower

_EXPANDED_AT_ONCE = 2**24


@dataclass(frozen=True)
class Dtypes:
    """main: the float type of most weights. wide: the tensors that are stored in more bits."""

    main: str
    wide: frozenset[str]

    @staticmethod
    def of(arrays: Weights) -> "Dtypes":
        floats = {name: array for name, array in arrays.items() if is_float(array)}
        counts = Counter[mx.Dtype]()
        for array in floats.values():
            counts[array.dtype] += array.size
        main = max(counts, key=counts.__getitem__, default=mx.float32)
        wide = (name for name, array in floats.items() if array.itemsize > main.size)
        return Dtypes(dtype_name(main), frozenset(wide))


class WeightFiles:
    """Only `open` and `packed_experts` work without the files.

    shapes: of the model's parameters. layers: those that MLX can pack.
    """

    def __init__(
        self, folder: ModelFolder, model: nn.Module, shapes: reading.Shapes, layers: Set[str]
    ) -> None:
        self.folder, self._model, self._shapes, self._layers = folder, model, shapes, layers
        self._tower: Tower | None = None
        self._tower_unknown = folder.keeps_vision
        self._dtypes: Dtypes | None = None

    def fetch(self) -> Dtypes:
        """Download the weights, and check their names and shapes."""
        if self._dtypes:
            return self._dtypes
        was_unseen = self.folder.bytes_to_download()
        self.folder.fetch_weights()
        is_taken_as_tied = self._lacks_head() or self.folder.adapter_shares_head
        if was_unseen and is_taken_as_tied and self.folder.hides_own_head():
            raise DistqError(
                f"{self.folder.name} stores a head that differs from its embeddings, although "
                "tie_word_embeddings ties them. Now that its weights are downloaded, repeat the "
                "command, and that head is kept."
            )
        stored = reading.language_weights(reading.released(self.folder), self._model, self._shapes)
        reading.drop_spare_head(stored, self._shapes)
        packed = {name.removesuffix(".scales") for name in stored if name.endswith(".scales")}
        found = {name: a.shape for name, a in stored.items()}
        for path in packed & self._layers:
            if not {f"{path}.weight", f"{path}.biases"} <= stored.keys():
                raise reading.mismatch(self.folder, f"{path} lacks its weight or its biases")
            del found[f"{path}.scales"], found[f"{path}.biases"]
            width = self._shapes[f"{path}.weight"][-1]
            found[f"{path}.weight"] = rows_of(stored, path, width, None).shape
        reading.check(self.folder, found, self._shapes)
        for path in self._layers - packed:
            if not is_float(stored[f"{path}.weight"]):
                raise self.folder.lossy_copy()
        try:
            self.carried(self.folder.declared_dtype)
        except NoTower as reason:
            self._do_without_tower(reason)
        self._remark_on_unused()
        self._dtypes = Dtypes.of(stored)
        return self._dtypes

    def open(self, release: reading.Release | None = None) -> Weights:
        """Lazy arrays: floats, or MLX's affine format. Opened anew, so none outlives its use."""
        release = release or reading.released(self.folder)
        stored = reading.language_weights(release, self._model, self._shapes)
        spare = reading.spare_head(stored, self._shapes)
        return {name: array for name, array in stored.items() if name not in spare}

    def packed_experts(self, name: str, release: reading.Release) -> Iterator[mx.array] | None:
        """A stack's experts in turn, if the files hold them all in one tensor of few bits."""
        if self.folder.adapter or not few_bits.stacks(release.tensors, self.folder.quantization):
            return None

        def runs() -> Iterator[mx.array]:
            count, *matrix = self._shapes[name]
            step = max(1, _EXPANDED_AT_ONCE // math.prod(matrix))
            for start in range(0, count, step):
                some = replace(release, experts=slice(start, start + step))
                stack = reading.language_weights(some, self._model, self._shapes)[name]
                # This layer may be one that the release keeps in 16 bits.
                yield from stack[start : start + step] if len(stack) == count else stack

        return runs()

    def exact(self) -> dict[str, Precision]:
        """By path, the layers whose few-bit values MLX can hold. Before `fetch`, by the config."""
        if self.folder.adapter:
            return {}
        if self._dtypes:
            release = reading.released(self.folder)
            found = reading.exact_precisions(release, self.open(release))
            return {path: found[n] for path in self._layers if (n := f"{path}.weight") in found}
        scheme = self.folder.quantization
        if (precision := few_bits.promised(self.folder.config, scheme)) is None:
            return {}
        # A release that has experts mostly leaves its other layers in 16 bits.
        shapes = {path: self._shapes[f"{path}.weight"] for path in self._layers}
        experts = [p for p, shape in shapes.items() if len(shape) == 3 and "attn" not in p]
        return dict.fromkeys(experts or shapes, precision)

    @property
    def tower(self) -> Tower | None:
        """Known before `fetch`, which may still find that the files hold none."""
        if self._tower_unknown:
            self._tower_unknown = False
            try:
                self._tower = find_tower(self.folder.config, self._model, self._shapes)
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
        wide, stored_as = Dtypes.of(arrays).wide, getattr(mx, dtype)
        return {
            name: a if name in wide else cast_floats(a, stored_as) for name, a in arrays.items()
        }

    def carried_bytes(self, dtype: str | None = None) -> int:
        """The size of `carried`, which leaves out `copies`. An estimate before `fetch`."""
        dtype = dtype or self.folder.declared_dtype
        if self._dtypes:
            return sum(array.nbytes for array in self.carried(dtype).values())
        return self.tower.stored_bytes(getattr(mx, dtype)) if self.tower else 0

    def draft_names(self) -> list[str]:
        """The tensors for multi-token prediction, for which MLX's model has no place."""
        depth = len(self._model.layers)
        return [name for name in self._unused() if is_draft(name, depth)]

    def _lacks_head(self) -> bool:
        return not any(name.endswith("lm_head.weight") for name in self._shapes)

    def _unused(self) -> list[str]:
        release = reading.released(self.folder)
        used = [*reading.language_weights(release, self._model, self._shapes).values()]
        if self.tower:
            shapes = {name: array.shape for name, array in self.tower.placeholders.items()}
            carried = reading.sanitized(release, self.tower.sanitize, shapes)
            used += [carried[name] for name in shapes]
        return reading.unused(release, used)

    def _remark_on_unused(self) -> None:
        depth, left = len(self._model.layers), self._unused()
        if unused := [name for name in left if not is_draft(name, depth)]:
            groups = Counter(".".join(name.split(".")[:3]) for name in unused)
            some = ", ".join(f"{name} ({count})" for name, count in sorted(groups.items())[:8])
            self.folder.remarks.append(
                f"Left out, as MLX's model has no place for them: {len(unused)} tensors, under "
                f"{some}{', and more' * (len(groups) > 8)}."
            )

    def _do_without_tower(self, reason: NoTower) -> None:
        self._tower = None
        self.folder.remarks.append(
            f"Only the language model is kept, and the result takes no images: {reason}."
        )
