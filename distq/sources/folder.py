"""Find a model, on disk or on the hub, and refuse it early if it cannot be used."""

import contextlib
import glob
import importlib.util
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import mlx.core as mx
from mlx_lm.utils import MODEL_REMAPPING

from distq.errors import DistqError
from distq.settings import QuantizeSettings
from distq.settings.quantize import DTYPES
from distq.sources import hub, weight_files
from distq.sources.adapter import PEFT_FILE, Adapter, read_adapter
from distq.sources.config import Config as Config
from distq.sources.config import as_transformers_reads, translated, untied
from distq.sources.headers import read_header
from distq.sources.minifloats import is_minifloat_release

LOCAL = "local:"  # stands before a folder's name, where its path must not be published
# To download. Which of them go along with a checkpoint is for `companions` to say.
_SMALL_FILES = (
    *("*.json", "*.model", "*.tiktoken", "*.txt", "*.py", "*.jinja", "tokenizer*", "README.md"),
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "*NOTICE*", "Notice*", "*USE_POLICY*", PEFT_FILE),
)
_OTHER_SUB_FOLDERS = ("*/*.json", "*/*.model", "*/*.tiktoken", "*/*.txt", "*/*.py")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_HEADS, _TABLE = ("lm_head.weight",), re.compile("embed|wte")
_WRAPPERS_KEYS = ("dtype", "torch_dtype", "quantization_config", "eos_token_id")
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
    def only_mlx_vlm_knows(self) -> bool:
        sees = self.config.get("vision_config") and not self.config.get("model_file")
        return bool(sees) and not is_known(self.config["model_type"])

    @property
    def text_type(self) -> str:
        return str((self.config.get("text_config") or {}).get("model_type"))

    @property
    def _configs(self) -> list[Config]:
        return [self.config.get("text_config") or {}, self.config]

    def weight_files(self) -> list[Path]:
        present = weight_files.files_in(self.path, self.config)
        # The cache may hold other weights of the same commit than those that transformers loads.
        known = hub.known_files(self.name, self.revision) if self.revision else None
        names = weight_files.choose(self.name, self.path, known or present, self.config)
        if absent := set(names) - present:
            raise DistqError(f"{min(absent)} of {self.name} is not downloaded. Repeat the command.")
        return [self.path / name for name in names]

    def with_adapter(self, adapter: Adapter) -> "ModelFolder":
        """The model that the adapter's own library runs."""
        if self.adapter and self.adapter.digest != adapter.digest:
            raise DistqError(
                f"{self.name} holds an adapter of its own, which transformers applies, and "
                f"{adapter.file.parent} is another. Give a copy of the model without "
                f"adapter_config.json and {PEFT_FILE}, or merge that adapter first."
            )
        if not self._shares_one_table():
            return replace(self, adapter=adapter)
        if not adapter.unties_head():
            return replace(self, adapter=replace(adapter, head="tied"))
        adapter = replace(adapter, head="untied")
        return replace(self, adapter=adapter, config=untied(self.config), stores_head=True)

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
            arrays: dict[str, Any] = {}
            for file in self.weight_files():
                read_header(file)
                arrays.update(mx.load(str(file)))  # type: ignore[arg-type]
        except (DistqError, RuntimeError, ValueError):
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
            cached = self.weight_files()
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
    if folder.hides_own_head():
        remark = (
            f"{name} stores a head that differs from its embeddings, although tie_word_embeddings "
            "ties them. That head is used, as transformers does."
        )
        said = [remark] * any(
            c.get("tie_word_embeddings") for c in (config, config.get("text_config") or {})
        )
        folder = replace(folder, config=untied(config), stores_head=True, remarks=said)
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
    if folder.is_quantized and not is_minifloat_release(folder.quantization):
        raise DistqError(
            f"{settings.model} is already quantized, and a second rounding would add to its "
            "loss. Give the original model: 16 or 32-bit, FP8 or MXFP4."
        )
    if sees := bool(folder.config.get("vision_config")) and not settings.text_only:
        require_mlx_vlm(settings.model)
    elif folder.only_mlx_vlm_knows:
        folder = _unwrapped(folder)
    is_bare = not (needs_weights or folder.revision or any(folder.path.glob("*.safetensors")))
    if is_bare:
        folder.remarks.append(f"{folder.name} holds no weights, so this plan rests on its config.")
    elif not folder.bytes_to_download():
        for file in folder.weight_files():
            read_header(file)
    return replace(folder.with_adapter(adapter) if adapter else folder, keeps_vision=sees)


def is_known(model_type: str) -> bool:
    """Whether mlx-lm has a model of this type."""
    module = MODEL_REMAPPING.get(model_type, model_type)
    return "." not in module and importlib.util.find_spec(f"mlx_lm.models.{module}") is not None


def require_mlx_vlm(name: str) -> None:
    if importlib.util.find_spec("mlx_vlm") is None:
        raise DistqError(
            f"{name} takes images, which needs mlx-vlm. Install it on this host: pip install "
            "mlx-vlm. To quantize its language model alone, pass --text-only."
        )


def _unwrapped(folder: ModelFolder) -> ModelFolder:
    """The language model under its own type, so that mlx-lm loads the result."""
    if not is_known(folder.text_type):
        raise DistqError(
            f"mlx-lm has no model of type {folder.text_type}, so no loader would read the language "
            f"model of {folder.name} alone. Drop --text-only."
        )
    outer = {key: folder.config[key] for key in _WRAPPERS_KEYS if key in folder.config}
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
            names = [name for file in folder.weight_files() for name in read_header(file).tensors]
        else:
            files = hub.known_files(folder.name, folder.revision) or ()
            names = list(weight_files.index_in_use(folder.path, files, folder.config) or ())
            if not names:
                return None
    except DistqError:
        return None  # whoever reads the weights reports this
    return any(name.endswith("lm_head.weight") for name in names)


def _read_config(folder: Path, name: str, commit: str | None) -> Config:
    remedy = "Give a Hugging Face model with config.json and safetensors weights."
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError as error:
        files = hub.file_sizes(name, commit) if commit else weight_files.files_in(folder, {})
        absent = DistqError(f"{name} has no config.json. {remedy}")
        raise weight_files.refusal(name, files) or absent from error
    except (OSError, ValueError) as error:
        raise DistqError(f"{name}: config.json is unreadable: {error}. {remedy}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise DistqError(f'{name}: config.json has no "model_type". {remedy}')
    return config
