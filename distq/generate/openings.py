"""How each passage of a model's own text begins. The model writes the rest."""

import re
import tomllib
from collections.abc import Iterator
from importlib import resources

import numpy as np

from distq.generate import tools
from distq.sources.tokenizer import Tokenizer

_REMEDY = "Repair it, or give --data a file."
_SHARE_OF_FILES = 0.4  # of the code
_WITHOUT_A_TEMPLATE = {"prose": 3, "code": 1}


class Openings:
    """A chat model is given tasks of several kinds. Any other continues a word, or a file."""

    def __init__(self, tokenizer: Tokenizer, bos: int | None) -> None:
        self._tokenizer, self._bos = tokenizer, [] if bos is None else [bos]
        self._topics = tomllib.loads(
            resources.files(__package__).joinpath("topics.toml").read_text("utf-8")
        )
        self.shares: dict[str, int] = (
            self._topics["shares"] if tokenizer.has_chat_template else _WITHOUT_A_TEMPLATE
        )

    def of(self, kind: str, longest: int, random: np.random.Generator) -> Iterator[list[int]]:
        """Endless, for one window. Only its first has a BOS."""
        first = self._one(kind, longest, random)
        yield first if first[: len(self._bos)] == self._bos else self._bos + first
        while True:
            tokens = self._one(kind, longest, random)
            yield tokens[len(self._bos) :] if tokens[: len(self._bos)] == self._bos else tokens

    def _one(self, kind: str, longest: int, random: np.random.Generator) -> list[int]:
        tokenizer, chats = self._tokenizer, self._tokenizer.has_chat_template
        if kind == "code" and (not chats or random.random() < _SHARE_OF_FILES):
            kind = "files"
        elif not chats:
            # Early ids are the commoner tokens in most vocabularies.
            ordinary = sorted(
                set(range(tokenizer.vocab_size // 4)) - set(tokenizer.all_special_ids)
            )
            return [*self._bos, int(random.choice(ordinary))]
        text = self._filled(str(random.choice(self._topics["asks"][kind])), random)
        if kind in ("prose", "files"):
            return list(tokenizer.encode(text, add_special_tokens=False))[:longest]
        offered = [tools.tool(**one) for one in self._topics["tools"]] if kind == "tools" else []
        # As many tools as leave room for an answer.
        for count in range(len(offered), 0, -1):
            some = [offered[i] for i in random.permutation(len(offered))[:count]]
            if len(tokens := tools.asking(tokenizer, text, some, False, _REMEDY)) <= longest:
                return tokens
        return tools.asking(tokenizer, text, [], kind == "reasoning", _REMEDY)[:longest]

    def _filled(self, ask: str, random: np.random.Generator) -> str:
        def filler(slot: re.Match[str]) -> str:
            if bounds := self._topics["numbers"].get(slot[1]):
                return str(random.integers(bounds[0], bounds[1] + 1))
            words = str(random.choice(self._topics["slots"][slot[1].lower()]))
            return words[0].upper() + words[1:] if slot[1][0].isupper() else words

        return re.sub(r"\{(\w+)\}", filler, ask)
