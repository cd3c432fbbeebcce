"""Find a model, on disk or on the hub, and refuse it early if it cannot be used."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from distq.errors import DistqError, first_line
from distq.settings import QuantizeSettings

Config = dict[str, Any]

WEIGHT_FILES = "model*.safetensors"
# All that a loader needs besides the weights.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "LICENSE*")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")


@dataclass(frozen=True)
class ModelFolder:
    """name: a hub id or an absolute path. revision: the hub's commit, or None for a folder."""

    name: str
    revision: str | None
    path: Path
    config: Config

    @property
    def is_quantized(self) -> bool:
        keys = ("quantization", "quantization_config")
        return any(config.get(key) for config in self._configs for key in keys)

    @property
    def context_length(self) -> int | None:
        found = (config.get(key) for config in self._configs for key in _CONTEXT_KEYS)
        return next((value for value in found if isinstance(value, int) and value > 0), None)

    @property
    def _configs(self) -> list[Config]:
        return [self.config.get("text_config") or {}, self.config]

    @property
    def remarks(self) -> list[str]:
        """What the user should know before this model is quantized."""
        if "vision_config" in self.config:
            return ["Only the language model is kept; the result takes no images."]
        return []

    @property
    def declared_dtype(self) -> str:
        return str(self.config.get("torch_dtype") or "bfloat16")

    def bytes_to_download(self) -> int:
        return 0

    def fetch_weights(self) -> None:
        if self.revision is not None:
            _download(self.name, self.revision, (WEIGHT_FILES,))


class _SlowDownloadBar(tqdm):
    """Shows only for a download that takes a while, not for a look into the cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})


def locate(name: str, revision: str | None = None) -> ModelFolder:
    """Get everything but the weights, so that checks come before the long download."""
    local = Path(name).expanduser()
    if local.is_file():
        raise DistqError(f"{name} is a file. Give the folder that holds config.json.")
    if local.is_dir():
        if revision is not None:
            raise DistqError(f"{name} is a folder, which has no revisions. Drop --revision.")
        return ModelFolder(str(local.resolve()), None, local.resolve(), _read_config(local, name))
    path = _download(name, revision, SMALL_FILES)
    return ModelFolder(name, path.name, path, _read_config(path, name))


def locate_source(settings: QuantizeSettings) -> ModelFolder:
    folder = locate(settings.model, settings.revision)
    if folder.is_quantized:
        raise DistqError(
            f"{settings.model} is already quantized, and a second rounding would add to its "
            "loss. Give the original 16 or 32-bit model."
        )
    return folder


def hub_cache() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=["*/*"],
                tqdm_class=_SlowDownloadBar,
            )
        )
    except hub_errors.HFValidationError as error:
        raise DistqError(
            f"There is no folder {name}, nor is that a hub id such as Qwen/Qwen3-8B. "
            "Check the spelling."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise DistqError(f"{name} has no revision {revision}. Check --revision.") from error
    except OSError as error:
        raise DistqError(
            f"There is no folder {name}, and the hub did not supply it: {first_line(error)}. "
            "Check the spelling and the network; for a gated or private model, run: hf auth login"
        ) from error


def _read_config(folder: Path, name: str) -> Config:
    remedy = "Give a Hugging Face model with config.json and safetensors weights."
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError as error:
        raise DistqError(f"{name} has no config.json. {remedy}") from error
    except (OSError, ValueError) as error:
        raise DistqError(f"{name}: config.json is unreadable: {error}. {remedy}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise DistqError(f'{name}: config.json has no "model_type". {remedy}')
    return config
