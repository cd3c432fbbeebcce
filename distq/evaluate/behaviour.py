"""What a checkpoint does when it is used, beside its source: KL alone does not show that."""

import itertools
import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from distq.evaluate.positions import Stretch
from distq.events import Listener
from distq.generate import batches, tools
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_whole
from distq.sources.tokenizer import Tokenizer, load_tokenizer

_REMEDY = "Repair the template, or drop the behaviour checks."
_LEAST_REPEATS, _LEAST_LOOP = 3, 24


@dataclass(frozen=True)
class Exchange:
    """same_tokens: how many the two answers share from their start."""

    prompt: str
    answer: str
    source_answer: str
    same_tokens: int


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """Of greedy answers. A figure is NaN if the source gave nothing to compare with.

    same_tokens: the mean, over the questions. identical: the share of them that never part.
    unended: of those that the source ends within half the length, the share that run on.
    looping: of those where the source does not loop, the share that do.
    tool_calls: the requests that the source answers with a call. Of those, `tools_parsed` get a
    call, `tools_same_name` one to the same tool, and `tools_same` one with the same arguments too.
    """

    answer_length: int
    same_tokens: float
    identical: float
    unended: float
    looping: float
    tool_calls: int
    tools_parsed: float
    tools_same_name: float
    tools_same: float
    exchanges: list[Exchange]
    kl_by_position: list[Stretch]


@dataclass(frozen=True)
class Examination:
    """The same tokens for every model. The first `asked` prompts offer no tools."""

    tokenizer: Tokenizer
    texts: list[str]
    prompts: list[list[int]]
    asked: int
    tools: list[tools.Tool]
    length: int

    @staticmethod
    def of(folder: ModelFolder, trusted: bool, own: Sequence[str], length: int) -> "Examination":
        """own: the user's questions, which are added."""
        known = tomllib.loads(
            resources.files(__package__).joinpath("questions.toml").read_text("utf-8")
        )
        tokenizer = load_tokenizer(folder, trusted)
        offered = [tools.tool(**one) for one in known["tools"]]
        context, chats = folder.context_length or 2**32, tokenizer.has_chat_template
        texts = [*known["questions" if chats else "openings"], *own]
        prompts = [
            tools.asking(tokenizer, t, [], False, _REMEDY) if chats else list(tokenizer.encode(t))
            for t in texts
        ]
        length, asked = max(1, min(length, context - max(map(len, prompts)))), len(texts)
        for text in known["requests"] if chats else ():
            if (
                len(prompt := tools.asking(tokenizer, text, offered, False, _REMEDY)) + length
                <= context
            ):
                texts, prompts = [*texts, text], [*prompts, prompt]
        return Examination(tokenizer, texts, prompts, asked, offered, length)

    def answers(self, folder: ModelFolder, trusted: bool, report: Listener) -> list[list[int]]:
        model = batches.in_little_memory(load_whole(folder, trusted), 0)
        endings = set(self.tokenizer.eos_token_ids)
        task = f"Asking {folder.path.name if not folder.revision else folder.name}"
        kinds = filter(None, (self.prompts[: self.asked], self.prompts[self.asked :]))
        return [
            a
            for some in kinds
            for a in batches.greedy(model, some, endings, self.length, report, task)
        ]

    def compared(
        self, ours: list[list[int]], theirs: list[list[int]], by_position: list[Stretch]
    ) -> Behaviour:
        """Without answers, only the long context is known."""
        decode, endings = self.tokenizer.decode, set(self.tokenizer.eos_token_ids)
        pairs = list(zip(ours, theirs, strict=True))
        plain = pairs[: self.asked]
        exchanges = [
            Exchange(text, decode(one), decode(other), shared_start(one, other))
            for text, (one, other) in zip(self.texts, pairs, strict=False)
        ]
        found = (
            [
                tools.first_call(self.tokenizer, text, self.tools)
                for text in (e.answer, e.source_answer)
            ]
            for e in exchanges[self.asked :]
        )
        names = {one["function"]["name"] for one in self.tools}
        calls = [(one, other) for one, other in found if other and other[0] in names]
        brief = [
            one for one, other in plain if other[-1] in endings and 2 * len(other) <= self.length
        ]
        return Behaviour(
            answer_length=self.length,
            same_tokens=_mean([exchange.same_tokens for exchange in exchanges[: self.asked]]),
            identical=_mean([one == other for one, other in plain]),
            unended=_mean([one[-1] not in endings for one in brief]),
            looping=_mean([loops(one) for one, other in plain if not loops(other)]),
            tool_calls=len(calls),
            tools_parsed=_mean([one is not None for one, _ in calls]),
            tools_same_name=_mean([one is not None and one[0] == other[0] for one, other in calls]),
            tools_same=_mean([one == other for one, other in calls]),
            exchanges=exchanges,
            kl_by_position=by_position,
        )


def shared_start(one: list[int], other: list[int]) -> int:
    return sum(
        1
        for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    )


def loops(tokens: list[int]) -> bool:
    """Whether the end of an answer is one run of tokens, over and over."""
    spans = (
        (period, max(_LEAST_REPEATS * period, _LEAST_LOOP)) for period in range(1, len(tokens))
    )
    return any(
        span <= len(tokens) and tokens[period - span :] == tokens[-span:-period]
        for period, span in spans
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan
