"""The source's files that a checkpoint needs. A training folder holds much else, and private."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from distq.errors import DistqError
from distq.sources import hub
from distq.sources.folder import ModelFolder
from distq.sources.tokenizer import (
    GENERATION_FILE,
    SETTINGS_FILES,
    TEMPLATE_FILES,
    VOCABULARY_FILES,
    Tokenizer,
    files_by_name,
    load_from,
    load_tokenizer,
    matching,
    read_config,
)

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_STANDARD = (*VOCABULARY_FILES, *SETTINGS_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES, GENERATION_FILE)
_CONFIGS = ("config.json", GENERATION_FILE, *SETTINGS_FILES[:2], *PROCESSOR_FILES)
_NAMING_KEYS = ("model_file", "configuration_files", "fast_tokenizer_files")
# LICENSE-MODEL and THIRD_PARTY_NOTICES.md, but not license_plates.txt.
_LICENCE = re.compile(
    r"(?i:licen[cs]e|notice|use_policy)|(\w+[-_])?(LICEN[CS]E|NOTICE|USE_POLICY)S?([-_.][A-Z].*)?"
)
_DOCUMENT = re.compile(r"(?i)\.(txt|md|pdf|rst)$")
_DATA = re.compile(r"\.[a-z]\w*$")
_WEIGHTS = (".safetensors", ".gguf", ".pt", ".pth", "model.bin", ".index.json")
_LOCAL_PATH = re.compile(r"(/[^/\s]+|~|\.\.?)/[^/\s]|[A-Za-z]:\\")
_HOLDS_TOKENS = ("_token", "_tokens", "added_tokens_decoder", "chat_template")
_PROBE = "The 3 quick façades, 中文.\n"


def read(folder: ModelFolder, trusted: bool) -> dict[str, bytes]:
    """By name, each file as the checkpoint holds it. config.json and the card are not copies."""
    _fetch_the_tokenizers_data(folder)
    files, tokenizer = files_by_name(folder), load_tokenizer(folder, trusted)
    configs = [read_config(files[name]) for name in _CONFIGS if name in files]
    names = matching(files, *_STANDARD) | set(tokenizer.vocab_files_names.values())
    names |= {
        name for config in configs for key in _NAMING_KEYS for name in _texts(config.get(key))
    }
    names |= _modules((config.get("auto_map") for config in configs), files)
    names = (names & files.keys()) - {"config.json"}
    names |= _undeclared_data(names, files, tokenizer, folder, trusted)
    # An adapter's licence does not lift its base's.
    licences = {file.name: file for file in folder.path.iterdir() if is_licence(file.name)}
    licences = {name: file for name, file in files.items() if is_licence(name)} | licences
    chosen = {name: files[name] for name in names} | licences
    contents = {name: public_bytes(file) for name, file in chosen.items() if file.is_file()}
    if SETTINGS_FILES[0] in files and files[SETTINGS_FILES[0]].parent != folder.path:
        # Some loaders stop only at the tokens that this file lists.
        settings = read_config(files[GENERATION_FILE]) if GENERATION_FILE in files else {}
        stops = {"eos_token_id": sorted(tokenizer.eos_token_ids)}
        contents[GENERATION_FILE] = _as_json(without_paths(settings) | stops)
    return dict(sorted(contents.items()))


def is_licence(name: str) -> bool:
    stem = _DOCUMENT.sub("", name)
    return bool(_LICENCE.fullmatch(stem)) and not _DATA.search(stem)


def public_bytes(file: Path) -> bytes:
    """The file's own, unless it is a config that holds a path of the machine that saved it.

    Generation settings are always written anew: mlx-lm passes over a file with a byte-order mark.
    """
    config = read_config(file) if file.name in _CONFIGS else {}
    public = without_paths(config)
    is_kept = public == config and file.name != GENERATION_FILE
    return file.read_bytes() if is_kept else _as_json(public)


def without_paths(value: Any) -> Any:
    """Trainers note where they loaded from and saved to. No loader needs that."""
    if isinstance(value, list):
        return [without_paths(item) for item in value if not _is_path(item)]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key.endswith(_HOLDS_TOKENS) else without_paths(item)
        for key, item in value.items()
        if key.endswith(_HOLDS_TOKENS) or not (key.endswith("name_or_path") or _is_path(item))
    }


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(_LOCAL_PATH.match(value))


def _fetch_the_tokenizers_data(folder: ModelFolder) -> None:
    """A first download takes only files of the usual kinds, and none without a network."""
    known = hub.known_files(folder.name, folder.revision) if folder.revision else None
    if known is None:
        return
    wanted = matching(known, *_STANDARD) | (_named_by_tokenizer(files_by_name(folder)) & set(known))
    if any(not (folder.path / name).exists() for name in wanted):
        with contextlib.suppress(hub.Unreachable):
            hub.download(folder.name, folder.revision, wanted)
    if absent := [name for name in wanted if not (folder.path / name).exists()]:
        raise DistqError(
            f"{min(absent)} of {folder.name} is not in the hub's cache, and the hub does not "
            "answer. Check the network, and that HF_HUB_OFFLINE is not set."
        )


def _named_by_tokenizer(files: Mapping[str, Path]) -> set[str]:
    """Every string in a custom tokenizer's code that could be the name of a data file."""
    config = read_config(files[SETTINGS_FILES[0]]) if SETTINGS_FILES[0] in files else {}
    modules = _modules([config.get("auto_map")], files)
    nodes = (node for name in modules for node in _nodes(files[name]))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {t for t in texts if isinstance(t, str) and not t.endswith((*_WEIGHTS, "config.json"))}


def _undeclared_data(
    names: set[str],
    files: Mapping[str, Path],
    tokenizer: Tokenizer,
    folder: ModelFolder,
    trusted: bool,
) -> set[str]:
    """The further files without which a custom tokenizer is not the same.

    Its code may also name the text that it was trained on, so each file is tried.
    """
    if not (needed := _named_by_tokenizer(files)):
        return set()
    needed, expected = (needed & files.keys()) - names, _behaviour(tokenizer)

    def suffices(further: set[str]) -> bool:
        chosen = {name: files[name] for name in (*names, *further, "config.json")}
        try:
            return _behaviour(load_from(chosen, folder, trusted)) == expected
        except DistqError:
            return False

    if not suffices(needed):
        raise DistqError(
            f"The tokenizer of {folder.name} reads a file that its code does not name, so a "
            "checkpoint would lack it. List that file in the class's vocab_files_names."
        )
    for name in sorted(needed):
        needed -= {name} if suffices(needed - {name}) else set()
    return needed


def _behaviour(tokenizer: Tokenizer) -> tuple[object, ...]:
    return tokenizer.get_vocab(), tokenizer.encode(_PROBE), tokenizer.chat_template


def _modules(auto_maps: Iterable[object], files: Mapping[str, Path]) -> set[str]:
    """The modules of these classes, and those in the folder that they import in turn."""
    classes = (name for auto_map in auto_maps for name in _texts(auto_map))
    waiting = {name.rpartition("--")[2].partition(".")[0] + ".py" for name in classes}
    found: set[str] = set()
    while waiting := (waiting & files.keys()) - found:
        found |= waiting
        # transformers runs a copy elsewhere, so only relative imports reach the folder.
        imports = [
            node
            for name in waiting
            for node in _nodes(files[name])
            if isinstance(node, ast.ImportFrom) and node.level
        ]
        waiting = {f"{node.module or alias.name}.py" for node in imports for alias in node.names}
    return found


def _nodes(module: Path) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(module.read_bytes()))
    except (SyntaxError, ValueError):
        return ()  # no loader can run it either


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _as_json(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
