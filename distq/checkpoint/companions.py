"""The source's files that go with its weights. A training folder holds much else, and private."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from distq.sources.folder import LICENCE_FILES, TEMPLATE_FILES

_PATTERNS = (
    *("tokenizer*", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json"),
    *("generation_config.json", "*processor_config.json"),
    *TEMPLATE_FILES,
    *LICENCE_FILES,
)
_NAMING_KEYS = ("auto_map", "model_file", "configuration_files")
# What code may name and need, and what must not go along even so.
_NAMEABLE = (".py", ".json", ".txt")
_STALE = ("config.json", "distq.json", "hf_quant_config.json", "adapter_config.json")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".pkl")
_ABSOLUTE = re.compile(r"[/~]|\.\.?/|[A-Za-z]:\\")


def copy(source: Path, folder: Path) -> None:
    """Byte for byte, but for a config that holds a path of the machine that saved it."""
    files = {file for pattern in _PATTERNS for file in source.glob(pattern)} | _code(source)
    for file in files:
        if file.is_file() and file.suffix not in _WEIGHTS:
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
            config = _config(file)
            if (public := without_paths(config)) != config:
                target.write_text(json.dumps(public, indent=2) + "\n")


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it loaded from. No loader needs that."""
    return {
        key: value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and _ABSOLUTE.match(str(value)))
    }


def _code(source: Path) -> set[Path]:
    """The files that the configs name, and those that the modules among them name in turn."""
    configs = [_config(file) for file in source.glob("*config.json")]
    text = json.dumps([config.get(key) for config in configs for key in _NAMING_KEYS])
    left = {
        file
        for file in source.iterdir()
        if file.suffix in _NAMEABLE and file.is_file()
        if file.name not in _STALE and not file.name.endswith(".index.json")
    }
    found: set[Path] = set()
    while named := {file for file in left - found if re.search(_mention(file), text)}:
        found |= named
        text = "\n".join(file.read_text(errors="replace") for file in named if file.suffix == ".py")
    return found


def _mention(file: Path) -> str:
    if file.suffix != ".py":
        return rf"\b{re.escape(file.name)}\b"
    module = re.escape(file.stem)
    return rf'("|--){module}\.|(from|import) +\.?{module}\b|import .*, *{module}\b'


def _config(file: Path) -> dict[str, Any]:
    if not file.name.endswith("config.json"):
        return {}
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
