"""A model's text as tokens and back, which needs none of its weights."""

from collections.abc import Sequence

from distq.errors import DistqError, UsageError
from distq.sources.locating import locate
from distq.sources.tokenizer import load_tokenizer


class Words:
    def __init__(self, name: str, trusted: bool) -> None:
        self.name, self.folder = name, locate(name)
        self.tokenizer = load_tokenizer(self.folder, trusted)
        self.size = len(self.tokenizer)

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        if text != text.encode(errors="replace").decode():
            raise UsageError("The text is not valid UTF-8. Convert it first.")
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens))

    def decode(self, ids: Sequence[int], special_tokens: bool) -> str:
        # A head may be wider than the vocabulary, so a model can choose an id that has no text.
        self.require_known(ids, max(self.size, self.folder.vocabulary_size or 0))
        options = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(list(ids), **options))

    def require_known(self, ids: Sequence[int], count: int | None = None) -> None:
        """count: of the ids that there are; by default, the rows of the model's table."""
        count = count or self.folder.vocabulary_size or self.size
        for stray in (token for token in ids if not 0 <= token < count):
            raise UsageError(f"{stray} is no token id of {self.name}. Give 0 to {count - 1}.")

    def require_same(self, other: "Words", given_as: str) -> None:
        if self.tokenizer.get_vocab() != other.tokenizer.get_vocab():
            raise DistqError(
                f"{other.name} has another vocabulary than {self.name}. "
                f"Give {given_as} a model with the same tokenizer."
            )
