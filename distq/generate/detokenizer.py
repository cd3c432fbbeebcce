"""Tokens to text that is safe to show: whole characters, and nothing of a stop string."""

from collections.abc import Sequence

from distq.sources.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._detokenizer = tokenizer.detokenizer
        self._stops = stops
        self._held = ""
        self.stopped_by: str | None = None

    def add(self, token: int) -> str:
        self._detokenizer.add_token(token)
        return self._release(self._detokenizer.last_segment)

    def finish(self) -> str:
        """What was held back, less a character whose last bytes never came."""
        if self.stopped_by is not None:
            return ""
        self._detokenizer.finalize()
        return self._release(self._detokenizer.last_segment.rstrip("\ufffd")) + self._held

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        # The string that is complete first wins, so that how tokens cut the text does not matter.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stopped_by = min(found)
            return text[:at]
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self._held = text[:at], text[at:]
                break
        return text
