"""A byte-level BPE tokenizer as lines of text, for `runner/tokenizer.cpp`. Strings are in hex."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from distq.errors import DistqError
from distq.generate.prompts import PLACEHOLDER, render
from distq.settings.generate import Request
from distq.sources.tokenizer import Tokenizer

# What the ByteLevel step of the tokenizers library splits on.
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# In a vocabulary a visible byte stands for itself, and the others take U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class _Unsupported(Exception):
    pass


def tokenizer_lines(tokenizer: Tokenizer, name: str) -> list[str]:
    try:
        if not hasattr(tokenizer, "backend_tokenizer"):
            _refuse("code of its own")
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        return [*_splitting(description), *_vocabulary(description), *_framing(tokenizer)]
    except _Unsupported as error:
        raise DistqError(
            f"The tokenizer of {name} has {error}, and the runner reads only byte-level BPE. "
            "Run this model with distq generate."
        ) from error


def _refuse(feature: str) -> NoReturn:
    raise _Unsupported(feature)


def _splitting(description: dict[str, Any]) -> Iterator[str]:
    if (kind := description["model"]["type"]) != "BPE":
        _refuse(f"a {kind} model")
    steps = list(_steps(description["pre_tokenizer"], "pretokenizers"))
    if not steps or steps[-1]["type"] != "ByteLevel":
        _refuse("SentencePiece-style BPE over characters")
    for step in _steps(description["normalizer"], "normalizers"):
        yield "nfc" if step["type"] == "NFC" else _refuse(f"a {step['type']} normalizer")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
                yield from [f"split {_hex(_GPT2_WORDS)}"] * splits
            case {"type": "Digits", "individual_digits": singly}:
                yield "split " + _hex(r"\p{N}" if singly else r"\p{N}+")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                yield f"split {_hex(pattern)}"
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                yield f"match {_hex(pattern)}"
            case _:
                _refuse(f"the splitting step {json.dumps(step)}")


def _steps(step: dict[str, Any] | None, members: str) -> Iterator[dict[str, Any]]:
    if step is not None and step["type"] == "Sequence":
        for member in step[members]:
            yield from _steps(member, members)
    elif step is not None:
        yield step


def _vocabulary(description: dict[str, Any]) -> Iterator[str]:
    model = description["model"]
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"):
        if model.get(option):
            _refuse(f"BPE with {option}")
    if model.get("ignore_merges"):
        yield "whole_words"
    ids = model["vocab"]
    for text, number in ids.items():
        if text and all(character in _BYTE_OF for character in text):
            yield f"token {number} {bytes(map(_BYTE_OF.__getitem__, text)).hex()}"
    for left, right in model["merges"]:
        yield f"merge {ids[left]} {ids[right]} {ids[left + right]}"
    for added in description["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            _refuse(f"the token {added['content']}, which depends on the spaces around it")
        yield f"added {added['id']} {_hex(added['content'])}"


def _framing(tokenizer: Tokenizer) -> Iterator[str]:
    bare, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    if framed[-len(bare) :] != bare:
        _refuse("a token that it appends to every text")
    yield from (f"start {token}" for token in framed[: -len(bare)])
    yield from (f"end {token}" for token in sorted(tokenizer.eos_token_ids))
    if tokenizer.has_chat_template:
        request = Request(PLACEHOLDER)
        before, _, after = render(tokenizer, request, request.messages).partition(PLACEHOLDER)
        yield from (f"chat_before {_hex(before)}", f"chat_after {_hex(after)}")


def _hex(text: str) -> str:
    return text.encode().hex()
