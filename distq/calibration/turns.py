"""Find the replies among the tokens of chats, by what the template puts around them."""

import itertools
from dataclasses import dataclass

import numpy as np

from distq.sources.tokenizer import Tokenizer

_ASK, _REPLY = "DISTQ-ASK", "DISTQ-REPLY"


@dataclass(frozen=True)
class Turns:
    """opening: the tokens before every reply. endings: any of which closes one."""

    opening: list[int]
    endings: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Turns | None":
        """None if the model has no template, or one that marks no reply."""
        if not tokenizer.has_chat_template:
            return None
        chat = [{"role": "user", "content": _ASK}, {"role": "assistant", "content": _REPLY}]
        try:
            whole = tokenizer.apply_chat_template(chat, tokenize=False)
            asking = tokenizer.apply_chat_template(
                chat[:1], tokenize=False, add_generation_prompt=True
            )
        except Exception:  # a template raises what it likes, and such chats are not read either
            return None
        between, _, after = str(whole).rpartition(_ASK)[2].partition(_REPLY)
        # Thinking may follow in one and not the other, and a last space joins the first word.
        pairs = zip(between, str(asking).rpartition(_ASK)[2], strict=False)
        shared = "".join(one for one, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
        opening, closing = (
            list(tokenizer.encode(text, add_special_tokens=False))
            for text in (shared.partition("<think>")[0].rstrip(), after)
        )
        endings = {*tokenizer.eos_token_ids, *set(closing[:1]) & set(tokenizer.all_special_ids)}
        own = max((place + 1 for place, token in enumerate(opening) if token in endings), default=0)
        return Turns(opening[own:], sorted(endings)) if opening[own:] and endings else None

    def replies(self, tokens: np.ndarray) -> list[slice]:
        """Each with its ending. One that the window cuts short runs to its end."""
        if len(tokens) <= len(self.opening):
            return []
        runs = np.lib.stride_tricks.sliding_window_view(tokens[:-1], len(self.opening))
        starts = np.flatnonzero((runs == self.opening).all(1)) + len(self.opening)
        stops = np.append(np.flatnonzero(np.isin(tokens, self.endings)) + 1, len(tokens))
        found = {int(stops[stops > start][0]): int(start) for start in starts[::-1]}
        return [slice(start, stop) for stop, start in sorted(found.items())]

    def judged(self, tokens: np.ndarray) -> np.ndarray:
        """A mask of the replies' tokens, or of all if there is no reply among them."""
        replies = self.replies(tokens)
        mask = np.full(len(tokens), not replies)
        for reply in replies:
            mask[reply] = True
        return mask
