"""Find a model, on disk or on the hub, and refuse it early if it cannot be used."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub

from distq.errors import DistqError
from distq.settings import QuantizeSettings
from distq.sources import few_bits, hub, mistral, weight_files
from distq.sources.adapter import PEFT_FILE, read_adapter
from distq.sources.config import (
    OUTER_KEYS,
    Config,
    as_mlx_vlm_reads,
    translated,
    untied,
)
from distq.sources.folder import LOCAL, ModelFolder
from distq.sources.loaders import is_known, require_mlx_vlm

# To download. Which of them go along with a checkpoint is for `companions` to say.
_SMALL_FILES = (
    *("*.json", "*.model", "*.tiktoken", "*.txt", "*.py", "*.jinja", "tokenizer*", "README.md"),
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "*NOTICE*", "Notice*", "*USE_POLICY*", PEFT_FILE),
)
_OTHER_SUB_FOLDERS = ("*/*.json", "*/*.model", "*/*.tiktoken", "*/*.txt", "*/*.py")
_ENCODER_TASKS = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForMultipleChoice")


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
