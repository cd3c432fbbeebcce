"""Keep an answer within a JSON schema, with llguidance."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from distq.errors import DistqError, UsageError, first_line
from distq.generate.runtime import require_extra
from distq.sources.tokenizer import Tokenizer

# Given free whitespace, a weak model can spend all its tokens on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Either would let through documents that do not validate.
_STRICT = {"lenient": False, "coerce_one_of": False}


def grammar_of(schema: Mapping[str, Any]) -> str:
    require_extra("llguidance", "schema", "--json-schema")
    from llguidance import LLMatcher

    try:
        grammar = LLMatcher.grammar_from_json_schema(dict(schema), _LAYOUT, _STRICT)
        if problem := LLMatcher.validate_grammar(grammar):
            raise ValueError(problem)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"--json-schema is invalid or unsupported: {first_line(error)}. Correct the schema."
        ) from error
    return str(grammar)


def grammar_vocabulary(tokenizer: Tokenizer) -> Any:
    """The tokenizer in llguidance's form. It is slow to build, so keep it."""
    from llguidance import hf

    try:
        return hf.from_tokenizer(tokenizer._tokenizer, eos_token=sorted(tokenizer.eos_token_ids))
    except (ValueError, TypeError) as error:
        raise DistqError(
            f"llguidance cannot use this tokenizer: {first_line(error)}. Drop --json-schema."
        ) from error


class SchemaMask:
    """A logits processor. It follows the history that it is given, which drafting rewinds."""

    def __init__(self, grammar: str, vocabulary: Any, prompt_length: int) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self._ends = set(vocabulary.eos_tokens)
        self._start = prompt_length
        self._taken: list[int] = []

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array:
        answer = np.asarray(history[self._start :]).tolist()
        if self._ends.intersection(answer):  # the loop runs a token past the end
            return logits
        while self._taken != answer[: len(self._taken)]:
            self._matcher.rollback(1)
            self._taken.pop()
        self._matcher.consume_tokens(answer[len(self._taken) :])
        self._taken = answer
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            reason = first_line(ValueError(self._matcher.get_error()))
            raise DistqError(f"The schema could not be followed: {reason}. Simplify it.")
        # A head may be wider than the vocabulary; `count` pads with zeros.
        allowed = np.unpackbits(bits, count=logits.shape[-1], bitorder="little").astype(bool)
        return mx.where(mx.array(allowed), logits, -mx.inf)
