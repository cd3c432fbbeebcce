"""A source's tokenizer: its own, or the one that its adapter was trained with."""

import fnmatch
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from mlx_lm import utils as mlx_lm

from distq.errors import DistqError, first_line
from distq.sources.folder import ModelFolder

Tokenizer = Any  # mlx-lm's wrapper, which forwards to a transformers tokenizer

GENERATION_FILE = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_REMEDY = "Give a model with its tokenizer files; custom code needs --trust-remote-code."


def matching(names: Iterable[str], *patterns: str) -> set[str]:
    return {name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)}


def files_by_name(folder: ModelFolder) -> dict[str, Path]:
    """The source's files, with those that an adapter was saved with in place of their kind."""
    base = _files_in(folder.path) | _derived(folder.path)
    if folder.adapter is None:
        return base
    own = _files_in(folder.adapter.file.parent) | _derived(folder.adapter.file.parent)
    replaced = [
        name for kind in (VOCABULARY_FILES, TEMPLATE_FILES) if matching(own, *kind) for name in kind
    ]
    taken = matching(own, *replaced, GENERATION_FILE, "*processor_config.json")
    if "tokenizer_config.json" in own:  # a whole tokenizer, which may have code and files too
        replaced += [*SETTINGS_FILES, *TEMPLATE_FILES]
        taken = own.keys() - {"config.json"}
    kept = base.keys() - matching(base, *replaced)
    return {name: base[name] for name in kept} | {name: own[name] for name in taken}


def load_tokenizer(folder: ModelFolder, trust_remote_code: bool) -> Tokenizer:
    if folder.adapter or _derived(folder.path):
        return load_from(files_by_name(folder), folder, trust_remote_code)
    return _load(folder.path, folder, trust_remote_code)


def load_from(files: Mapping[str, Path], folder: ModelFolder, trusted: bool) -> Tokenizer:
    """The tokenizer of a folder that holds only these files."""
    with tempfile.TemporaryDirectory(prefix="distq-") as scratch:
        # transformers caches custom code under the folder's name.
        path = Path(scratch, folder.path.name)
        for name, file in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).symlink_to(file)
        return _load(path, folder, trusted)


def _load(path: Path, folder: ModelFolder, trusted: bool) -> Tokenizer:
    stops = _stop_tokens(path)
    try:
        tokenizer = mlx_lm.load_tokenizer(path, {"trust_remote_code": trusted}, stops)
    except Exception as error:  # transformers raises many kinds
        raise DistqError(
            f"The tokenizer of {folder.name} did not load: {first_line(error)}. {_REMEDY}"
        ) from error
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise DistqError(f"The tokenizer of {folder.name} has no vocabulary. {_REMEDY}")
    return tokenizer


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DistqError(f"{file.resolve()} is no JSON object: {error}. Repair it.") from error


def _stop_tokens(folder: Path) -> list[int] | None:
    """The tokens that end an answer. As in transformers, the generation config's come first."""
    for file in filter(Path.exists, (folder / GENERATION_FILE, folder / "config.json")):
        if (given := read_config(file).get("eos_token_id")) not in (None, []):
            stops = given if isinstance(given, list) else [given]
            if not all(isinstance(token, int) for token in stops):
                raise DistqError(f"{file.resolve()} has eos_token_id {given}. Give whole numbers.")
            return stops
    return None


def _files_in(folder: Path) -> dict[str, Path]:
    files = [*folder.iterdir(), *folder.glob(TEMPLATE_FILES[-1])]
    return {str(file.relative_to(folder)): file for file in files if file.is_file()}


def _derived(folder: Path) -> dict[str, Path]:
    """The files that loaders need, where a folder has their contents only in another form."""
    files, template = _files_in(folder), None
    if "tekken.json" in files and not matching(files, "tokenizer.json", SETTINGS_FILES[0]):
        return _files_in(Path(_from_tekken(files["tekken.json"]).name))
    if (own := matching(files, "tokenizer.model.v*")) and not matching(files, *VOCABULARY_FILES):
        return _files_in(Path(_from_sentencepiece(files[max(own)]).name))
    for name in ("processor_config.json", "chat_template.json"):
        template = (
            read_config(files[name]).get("chat_template", template) if name in files else template
        )
    if not isinstance(template, str) or TEMPLATE_FILES[0] in files:
        return {}
    if SETTINGS_FILES[0] in files and read_config(files[SETTINGS_FILES[0]]).get("chat_template"):
        return {}
    return _files_in(Path(_with_template(template).name))


@functools.cache
def _with_template(template: str) -> tempfile.TemporaryDirectory[str]:
    scratch = tempfile.TemporaryDirectory(prefix="distq-")
    Path(scratch.name, TEMPLATE_FILES[0]).write_text(template, "utf-8")
    return scratch


@functools.cache
def _from_tekken(file: Path) -> tempfile.TemporaryDirectory[str]:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    return _saved(lambda: convert_tekken_tokenizer(str(file)), file)


@functools.cache
def _from_sentencepiece(file: Path) -> tempfile.TemporaryDirectory[str]:
    def load() -> Tokenizer:
        with tempfile.TemporaryDirectory(prefix="distq-") as scratch:
            Path(scratch, "tokenizer.model").symlink_to(file)
            return transformers.LlamaTokenizer.from_pretrained(scratch)

    return _saved(load, file)


def _saved(load: Callable[[], Tokenizer], file: Path) -> tempfile.TemporaryDirectory[str]:
    scratch = tempfile.TemporaryDirectory(prefix="distq-")
    try:
        tokenizer = load()
        tokenizer.add_bos_token = True
        tokenizer.save_pretrained(scratch.name)
    except Exception as error:  # transformers raises many kinds
        raise DistqError(f"{file} did not load: {first_line(error)}. {_REMEDY}") from error
    return scratch
