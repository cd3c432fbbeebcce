"""The KV caches of a model's latest answers, for the prompts that will follow them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distq.generate.caches import Cache, can_go_back

_MOST_CHATS = 32
_TEMPLATE_SLACK = 8  # tokens: some templates open an answer otherwise than they record it


@dataclass(frozen=True)
class _Chat:
    """asked: the tokens of its prompt. drafts: the draft model's cache."""

    cache: Cache
    drafts: Cache | None
    asked: int

    @property
    def nbytes(self) -> int:
        caches = filter(None, (self.cache, self.drafts))
        return sum(layer.nbytes for cache in caches if cache.tokens for layer in cache.layers)


class RecentCaches:
    """room: the bytes that all but the latest may take. The one unused for longest goes first."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._chats: list[_Chat] = []

    def take(
        self, prompt: Sequence[int], fresh: Cache, drafts: Cache | None
    ) -> tuple[Cache, Cache | None]:
        """The caches that spare the most of a prompt. Another chat's are copied, and stay."""

        def spared(chat: _Chat) -> int:
            shared = chat.cache.shared_with(prompt) * (chat.cache.form == fresh.form)
            return (
                shared if shared == len(chat.cache.tokens) or can_go_back(chat.cache.layers) else 0
            )

        best = max(reversed(self._chats), key=spared, default=None)
        if best is None or not spared(best):
            return fresh, drafts
        cache, own = best.cache, best.drafts
        if spared(best) >= max(best.asked - _TEMPLATE_SLACK, best.asked * 0.9) or not self._room:
            self._chats = [chat for chat in self._chats if chat is not best]
        else:
            cache, own = _copy(cache), own and _copy(own)
        return cache, own if own and drafts and own.model is drafts.model else drafts

    def keep(self, cache: Cache, drafts: Cache | None, asked: int) -> None:
        self._chats.append(_Chat(cache, drafts, asked))
        while (
            len(self._chats) > _MOST_CHATS or sum(c.nbytes for c in self._chats[:-1]) > self._room
        ):
            del self._chats[0]

    def forget_drafts(self) -> None:
        self._chats = [replace(chat, drafts=None) for chat in self._chats]


def _copy(cache: Cache) -> Cache:
    return replace(cache, layers=copy.deepcopy(cache.layers), tokens=list(cache.tokens))
