"""Find a model, on disk or on the hub, and refuse it early if it cannot be used."""

import contextlib
import glob
import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import mlx.core as mx

from distq.errors import DistqError, first_line
from distq.settings import QuantizeSettings
from distq.settings.quantize import DTYPES
from distq.sources import few_bits, hub, mistral, pickles, weight_files
from distq.sources.adapter import PEFT_FILE, Adapter, read_adapter
from distq.sources.config import (
    OUTER_KEYS,
    as_mlx_vlm_reads,
    as_transformers_reads,
    translated,
    untied,
    with_vocabulary,
)
from distq.sources.config import Config as Config
from distq.sources.headers import Tensor, read_header
from distq.sources.loaders import is_known, needs_mlx_vlm, require_mlx_vlm

LOCAL = "local:"  # stands before a folder's name, where its path must not be published
# To download. Which of them go along with a checkpoint is for `companions` to say.
_SMALL_FILES = (
    *("*.json", "*.model", "*.tiktoken", "*.txt", "*.py", "*.jinja", "tokenizer*", "README.md"),
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "*NOTICE*", "Notice*", "*USE_POLICY*", PEFT_FILE),
)
_OTHER_SUB_FOLDERS = ("*/*.json", "*/*.model", "*/*.tiktoken", "*/*.txt", "*/*.py")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_UNREADABLE = {"F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F64"}
_HEADS, _TABLE = ("lm_head.weight",), re.compile("embed|wte")
_ENCODER_TASKS = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForMultipleChoice")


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


def locate(name: str, revision: str | None = None) -> ModelFolder:
    """Get everything but the weights, so that checks come before the long download."""
    local = Path(name).expanduser()
    if local.is_file():
        raise DistqError(
            f"{name} is a file. Give the folder that holds config.json and safetensors weights; "
            "distq reads no GGUF."
        )
    if local.is_dir():
        if revision is not None:
            raise DistqError(f"{name} is a folder, which has no revisions. Drop --revision.")
        path, commit = local.resolve(), None
    elif name.startswith(LOCAL):
        raise DistqError(
            f"The source is a folder named {name.removeprefix(LOCAL)}. Its path is kept only in "
            "the run log, which is not beside the checkpoint."
        )
    else:
        path = hub.download(name, revision, _SMALL_FILES, _OTHER_SUB_FOLDERS)
        commit = path.name
    raw = _read_config(path, name, commit)
    # An MLX checkpoint is read as its loaders read it, right or wrong.
    config = raw if "quantization" in raw else translated(raw)
    folder = ModelFolder(name if commit else str(path), commit, path, config)
    folder = replace(folder, stores_head=_stores_head(folder))
    if "quantization" in raw:
        return folder
    if folder.is_quantized and not few_bits.is_readable(folder.quantization) and _is_plain(folder):
        folder = replace(folder, config=_without_quantization(config))  # as a merge leaves it
    if folder.hides_own_head():
        remark = (
            f"{name} stores a head that differs from its embeddings, although tie_word_embeddings "
            "ties them. That head is used, as transformers does."
        )
        said = [remark] * any(
            c.get("tie_word_embeddings") for c in (config, config.get("text_config") or {})
        )
        folder = replace(folder, config=untied(folder.config), stores_head=True, remarks=said)
    if not (path / "config.json").exists():
        folder.remarks.append(mistral.remark(path, name))
    if (path / "adapter_config.json").exists() and any(path.glob("adapter_model.*")):
        folder.remarks.append(
            f"{name} holds an adapter beside its weights. It is merged in, as transformers applies "
            "it. If the weights have it already, remove adapter_config.json."
        )
        return folder.with_adapter(read_adapter(str(path)))
    return folder


def locate_source(settings: QuantizeSettings, needs_weights: bool = True) -> ModelFolder:
    """Refuses all that shows without building the model or downloading its weights."""
    adapter = read_adapter(settings.adapter_path) if settings.adapter_path else None
    named = Path(settings.model).expanduser()
    is_config = not needs_weights and named.name == "config.json" and named.is_file()
    folder = locate(
        str(named.absolute().parent) if is_config else settings.model, settings.revision
    )
    _check_decoder(folder)
    is_adapters_base = adapter is not None and "quantization" in folder.config
    if folder.is_quantized and not (few_bits.is_readable(folder.quantization) or is_adapters_base):
        raise folder.lossy_copy()
    if original := folder.is_quantized and not adapter and folder.quantized_from():
        folder.remarks.append(f"{folder.name} was quantized from {original}, the better source.")
    if sees := bool(folder.config.get("vision_config")) and not settings.text_only:
        otherwise = "To quantize its language model alone, pass --text-only."
        is_possible = folder.loader == "mlx-lm" or is_known(folder.text_type)
        require_mlx_vlm(settings.model, "takes images", otherwise * is_possible)
        folder = replace(folder, config=as_mlx_vlm_reads(folder.config))
    elif not is_known(folder.config["model_type"]) and folder.config.get("vision_config"):
        folder = _unwrapped(folder) if is_known(folder.text_type) else folder
    is_bare = not (
        needs_weights or folder.revision or any(map(_holds_weights, folder.path.iterdir()))
    )
    if is_bare:
        folder.remarks.append(f"{folder.name} holds no weights, so this plan rests on its config.")
    elif not folder.bytes_to_download():
        folder.tensors()
    return replace(folder.with_adapter(adapter) if adapter else folder, keeps_vision=sees)


def _holds_weights(file: Path) -> bool:
    return file.suffix == ".safetensors" or file.match("pytorch_model*.bin")


def _is_plain(folder: ModelFolder) -> bool:
    """Whether every matrix is one of floats, whatever the config says. False if that is unknown."""
    try:
        if folder.bytes_to_download():
            files = huggingface_hub.get_safetensors_metadata(folder.name, revision=folder.revision)
            held: list[Any] = [file.tensors for file in files.files_metadata.values()]
        else:
            held = list(folder.tensors().values())
    except Exception:  # the job then goes by the config
        return False
    matrices = (one for tensors in held for one in tensors.values() if len(one.shape) > 1)
    return all(one.dtype in ("BF16", "F16", "F32", "F8_E4M3") for one in matrices)


def _without_quantization(config: Config) -> Config:
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    return kept | {k: _without_quantization(kept[k]) for k in ["text_config"] if kept.get(k)}


def _unwrapped(folder: ModelFolder) -> ModelFolder:
    """The language model under its own type, so that mlx-lm loads the result."""
    outer = {key: folder.config[key] for key in OUTER_KEYS if key in folder.config}
    config = {k: v for k, v in folder.config["text_config"].items() if v is not None} | outer
    config.pop("architectures", None)
    return replace(folder, config=translated(config), unwrapped=True)


def hub_cache() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _check_decoder(folder: ModelFolder) -> None:
    classes = folder.config.get("architectures") or []
    if folder.config.get("is_encoder_decoder") or any(
        str(name).endswith(_ENCODER_TASKS) for name in classes
    ):
        raise DistqError(
            f"{folder.name} (model type {folder.config['model_type']}) is an encoder, an "
            "encoder-decoder or a classifier. Give a causal language model."
        )


def _stores_head(folder: ModelFolder) -> bool | None:
    """Whether a local source stores a head. A plan must not depend on the hub's cache."""
    try:
        if folder.revision is None:
            names = [name for tensors in folder.tensors().values() for name in tensors]
        else:
            files = hub.known_files(folder.name, folder.revision) or ()
            names = list(weight_files.index_in_use(folder.path, files, folder.config) or ())
            if not names:
                return None
    except DistqError:
        return None  # whoever reads the weights reports this
    return any(name.endswith("lm_head.weight") or name == "output.weight" for name in names)


def _read_config(folder: Path, name: str, commit: str | None) -> Config:
    remedy = "Give a Hugging Face model with config.json and safetensors weights."
    try:
        if (folder / mistral.PARAMS_FILE).exists() and not (folder / "config.json").exists():
            return mistral.config_of(folder, name)
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError as error:
        files = hub.file_sizes(name, commit) if commit else weight_files.files_in(folder, {})
        absent = DistqError(f"{name} has no config.json. {remedy}")
        raise weight_files.refusal(name, files) or absent from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        file = "config.json" if (folder / "config.json").exists() else mistral.PARAMS_FILE
        raise DistqError(f"{name}: {file} is unreadable: {error}. {remedy}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise DistqError(f'{name}: config.json has no "model_type". {remedy}')
    return config
