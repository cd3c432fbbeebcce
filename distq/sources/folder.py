"""A model's folder: what its config says, and which files hold its weights."""

import contextlib
import glob
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import mlx.core as mx

from distq.errors import DistqError, first_line
from distq.settings.quantize import DTYPES
from distq.sources import hub, pickles, weight_files
from distq.sources.adapter import PEFT_FILE, Adapter
from distq.sources.config import (
    Config,
    as_transformers_reads,
    untied,
    with_vocabulary,
)
from distq.sources.headers import Tensor, read_header
from distq.sources.loaders import needs_mlx_vlm

LOCAL = "local:"  # stands before a folder's name, where its path must not be published
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_UNREADABLE = {"F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F64"}
_HEADS, _TABLE = ("lm_head.weight",), re.compile("embed|wte")


@dataclass(frozen=True)
class ModelFolder:
    """name: a hub id or an absolute path. revision: the hub's commit, or None for a folder.

    stores_head: whether there is an lm_head among the weights, if that shows before a download.
    keeps_vision: whether a vision tower is to be carried over.
    unwrapped: the config is that of the language model inside the files' vision model.
    remarks: what rank 0 has found out that the user should know.
    """

    name: str
    revision: str | None
    path: Path
    config: Config
    stores_head: bool | None = None
    adapter: Adapter | None = None
    keeps_vision: bool = False
    unwrapped: bool = False
    remarks: list[str] = field(default_factory=list, compare=False)

    @property
    def public_name(self) -> str:
        return self.name if self.revision else LOCAL + self.path.name

    @property
    def quantization(self) -> Config:
        """MLX's entry in the config, or else that of transformers. Empty for neither."""
        keys = ("quantization", "quantization_config")
        found = (config.get(key) for key in keys for config in self._configs)
        return next((entry for entry in found if entry and isinstance(entry, dict)), {})

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization)

    @property
    def declared_dtype(self) -> str:
        found = (config.get(key) for config in self._configs for key in ("dtype", "torch_dtype"))
        return next((str(dtype) for dtype in found if dtype in DTYPES), "bfloat16")

    @property
    def context_length(self) -> int | None:
        found = (config.get(key) for config in self._configs for key in _CONTEXT_KEYS)
        return next((value for value in found if isinstance(value, int) and value > 0), None)

    @property
    def vocabulary_size(self) -> int | None:
        found = (config.get("vocab_size") for config in self._configs)
        return next((value for value in found if isinstance(value, int)), None)

    @property
    def ties_head(self) -> bool:
        """For the models that mlx-lm ties when their weights hold no head."""
        if self.stores_head is not None:
            return not self.stores_head
        return all(config.get("tie_word_embeddings", True) for config in self._configs)

    @property
    def adapter_shares_head(self) -> bool:
        """Whether an adapter is merged on the view that the base's head is its embeddings."""
        return self.adapter is not None and self.adapter.head != "own"

    @property
    def loader(self) -> str:
        return "mlx-vlm" if needs_mlx_vlm(self.config) else "mlx-lm"

    @property
    def text_type(self) -> str:
        return str((self.config.get("text_config") or {}).get("model_type"))

    @property
    def _configs(self) -> list[Config]:
        return [self.config.get("text_config") or {}, self.config]

    def weight_files(self) -> list[Path]:
        """The weights as safetensors files."""
        stored = self.stored_files()
        return [s for f in stored for s in (pickles.converted(f) if f.suffix == ".bin" else [f])]

    def tensors(self) -> dict[Path, dict[str, Tensor]]:
        """By file, those in use. Of two copies, that which the index names holds."""
        held = {file: read_header(file).tensors for file in self.weight_files()}
        counts = Counter(name for tensors in held.values() for name in tensors)
        if twice := {name for name, count in counts.items() if count > 1}:
            names = weight_files.files_in(self.path, self.config)
            index = weight_files.index_in_use(self.path, names, self.config) or {}
            if lost := [n for n in twice if n not in held.get(self.path / index.get(n, ""), ())]:
                raise DistqError(
                    f"{self.name} holds {min(lost)} in several shards, and no index says which "
                    "holds. Remove the stale shards."
                )
            held = {
                file: {
                    n: t for n, t in own.items() if n not in twice or self.path / index[n] == file
                }
                for file, own in held.items()
            }
        return held

    def arrays(self) -> dict[str, mx.array]:
        """Lazy, as the files hold them."""
        arrays: dict[str, mx.array] = {}
        for file, tensors in self.tensors().items():
            if odd := _UNREADABLE & {tensor.dtype for tensor in tensors.values()}:
                raise DistqError(
                    f"{file} holds {min(odd)}, which MLX lacks. Give a 16-bit release."
                )
            try:
                loaded: Any = mx.load(str(file))
            except (RuntimeError, ValueError) as error:
                raise DistqError(
                    f"MLX cannot read {file}: {first_line(error)}. "
                    "Download it again, or give a 16-bit release."
                ) from error
            arrays |= {name: loaded[name] for name in tensors}
        return arrays

    def stored_files(self) -> list[Path]:
        """The files of weights, as the source has them."""
        present = weight_files.files_in(self.path, self.config)
        # The cache may hold other weights of the same commit than those that transformers loads.
        known = hub.known_files(self.name, self.revision) if self.revision else None
        names = weight_files.choose(self.name, self.path, known or present, self.config)
        if absent := set(names) - present:
            raise DistqError(f"{min(absent)} of {self.name} is not downloaded. Repeat the command.")
        return [self.path / name for name in names]

    def quantized_from(self) -> str | None:
        """The model of which this is a quantized copy, if its card says so."""
        with contextlib.suppress(Exception):  # no card, or one that the hub's client cannot parse
            card = huggingface_hub.metadata_load(self.path / "README.md") or {}
            base = card["base_model"]
            if card.get("base_model_relation", "quantized") == "quantized":
                return str(base[0] if isinstance(base, list) else base)
        return None

    def lossy_copy(self) -> DistqError:
        original = self.quantized_from() or "the model that it was made from"
        return DistqError(
            f"{self.name} is already quantized, and a second rounding would add to its loss. "
            f"Give {original}, as its maker released it."
        )

    def with_adapter(self, adapter: Adapter) -> "ModelFolder":
        """The model that the adapter's own library runs."""
        if self.adapter and self.adapter.digest != adapter.digest:
            raise DistqError(
                f"{self.name} holds an adapter of its own, which transformers applies, and "
                f"{adapter.file.parent} is another. Give a copy of the model without "
                f"adapter_config.json and {PEFT_FILE}, or merge that adapter first."
            )
        config, size = self.config, adapter.vocabulary_size()
        config = with_vocabulary(config, size) if size and size != self.vocabulary_size else config
        if not self._shares_one_table():
            return replace(self, adapter=adapter, config=config)
        if not adapter.unties_head():
            return replace(self, adapter=replace(adapter, head="tied"), config=config)
        adapter = replace(adapter, head="untied")
        return replace(self, adapter=adapter, config=untied(config), stores_head=True)

    def _shares_one_table(self) -> bool:
        flags = (config.get("tie_word_embeddings") for config in reversed(self._configs))
        default = getattr(as_transformers_reads(self.config), "tie_word_embeddings", self.ties_head)
        return bool(next((flag for flag in flags if flag is not None), default))

    def hides_own_head(self) -> bool:
        """Whether a loader may drop a stored head as tied, although it repeats no table."""
        flags = [config.get("tie_word_embeddings") for config in self._configs if config]
        if self.stores_head is False or (
            all(flag is False for flag in flags) and not self.adapter_shares_head
        ):
            return False
        try:
            arrays = self.arrays()
        except DistqError:
            return False  # not downloaded yet, or damaged, which whoever reads the weights reports
        heads = [array for name, array in arrays.items() if name.endswith(_HEADS)]
        tables = [a for n, a in arrays.items() if not n.endswith(_HEADS) and _TABLE.search(n)]
        tables = [table for table in tables if heads and table.shape == heads[0].shape]
        return bool(tables) and not any(mx.array_equal(t, heads[0], stream=mx.cpu) for t in tables)

    def bytes_to_download(self) -> int:
        return sum(self._absent_weights().values())

    def fetch_weights(self) -> None:
        if absent := self._absent_weights():
            hub.download(self.name, self.revision, map(glob.escape, absent))
            if any(not (self.path / name).exists() for name in absent):
                raise self._not_cached()

    def _absent_weights(self) -> dict[str, int]:
        """Sizes by name. The hub is asked only if the cache is not plainly complete."""
        if self.revision is None:
            return {}
        cached: list[Path] = []
        with contextlib.suppress(DistqError):
            cached = self.stored_files()
        if cached and cached[0].name.startswith(("model.", "model-")):
            return {}
        try:
            sizes = hub.file_sizes(self.name, self.revision)
        except hub.Unreachable as error:
            if cached:
                return {}
            raise self._not_cached() from error
        wanted = weight_files.choose(self.name, self.path, sizes, self.config)
        absent = {name: sizes[name] for name in wanted if not (self.path / name).exists()}
        if absent and huggingface_hub.is_offline_mode():
            raise self._not_cached()
        return absent

    def _not_cached(self) -> DistqError:
        return DistqError(
            f"The weights of {self.name} are not all in the hub's cache, and the hub does "
            "not answer. Check the network, and that HF_HUB_OFFLINE is not set."
        )
