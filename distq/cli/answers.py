"""What `distq generate` prints: an answer as it comes, or two that are compared."""

import dataclasses
import itertools
import math
import sys
from dataclasses import dataclass
from typing import Any

from distq.cli.display import Display
from distq.evaluate.wording import printable
from distq.events import Progress, amount
from distq.generate import cache_files
from distq.generate.answer import Watch
from distq.generate.chunks import Candidate, Chunk, Ending, Token
from distq.generate.session import Session
from distq.settings import GenerateSettings

PARTING = "[>>]"
_REASONS = {"end": "the end of the answer", "length": "the token limit"}


@dataclass(frozen=True)
class _Answer:
    model: str
    dtype: str
    chunks: list[Chunk]
    ending: Ending

    @property
    def tokens(self) -> list[Token]:
        return [token for chunk in self.chunks for token in chunk.tokens]

    def text(self, part: slice = slice(None)) -> str:
        return "".join(chunk.text for chunk in self.chunks[part])

    def facts(self) -> dict[str, Any]:
        tokens = list(map(dataclasses.asdict, self.tokens))
        found = {"model": self.model, "dtype": self.dtype, "text": self.text(), "tokens": tokens}
        return found | dataclasses.asdict(self.ending)


def show(settings: GenerateSettings, display: Display) -> None:
    model, adapter = settings.model, settings.adapter_path
    if model is None:
        model, its_adapter = cache_files.maker_of(str(settings.prompt_cache_file))
        adapter = adapter or its_adapter
        display.say(f"The prompt cache names its model: {model}", "dim")

    def session(name: str, draft: str | None) -> Session:
        return Session(
            name,
            display,
            adapter_path=adapter,
            draft_model=draft,
            vision=bool(settings.image),
            trusted=settings.trust_remote_code,
        )

    sessions = [session(model, settings.draft_model)]
    if settings.compare is None:
        answer = _collect(sessions[0], settings, display, live=not settings.json)
        display.document(answer.facts())
        _details(answer, settings, display)
        return
    sessions.append(session(settings.compare, None))
    sessions[0].words.require_same(sessions[1].words, "--compare")
    # Each is let go before the next one loads.
    ours, theirs = (_collect(sessions.pop(0), settings, display, live=False) for _ in range(2))
    pairs = list(itertools.zip_longest(ours.tokens, theirs.tokens))
    at = next((i for i, (a, b) in enumerate(pairs) if not (a and b and a.id == b.id)), None)
    display.document(ours.facts() | {"source": theirs.facts(), "parts_at": at})
    for answer in (ours, theirs):
        if not settings.json:
            marked = [answer.text(slice(at))] + (
                [] if at is None else [answer.text(slice(at, None))]
            )
            _print(f"== {answer.model}\n{PARTING.join(marked)}\n")
        _details(answer, settings, display)
    if settings.json:
        return
    _print(f"== They were computed in {' and '.join(dict.fromkeys([ours.dtype, theirs.dtype]))}.\n")
    if at is None:
        _print(f"== The answers agree on all {len(pairs)} tokens.\n")
    else:
        mine, other = map(_with_probability, pairs[at])
        _print(
            f"== They part at token {at + 1}, {PARTING}: {mine}, against the source's {other}.\n"
        )


def _collect(session: Session, settings: GenerateSettings, display: Display, live: bool) -> _Answer:
    def progress(done: int, total: int) -> None:
        if settings.verbose and total > settings.prefill_step_size:
            display(Progress("Prompt", done, total))

    chunks: list[Chunk] = []
    for chunk in session.generate(settings, Watch(progress)):
        if not chunks:
            display.__exit__()  # a live bar, even an empty one, would redraw over the answer
        chunks.append(chunk)
        if live:
            _print(chunk.text + "\n" * (chunk.ending is not None))
    assert chunk.ending is not None
    return _Answer(session.name, session.dtype, chunks, chunk.ending)


def _details(answer: _Answer, settings: GenerateSettings, display: Display) -> None:
    if settings.top_logprobs and not settings.json:
        for token in answer.tokens:
            rivals = "  ".join(f"{rival.text!r} {rival.logprob:.3f}" for rival in token.top)
            _print(f"{token.text!r:<16} {token.logprob:8.3f} | {rivals}\n")
    if not settings.verbose:
        return
    end = answer.ending
    cached = f" ({end.cached_tokens} cached)" if end.cached_tokens else ""
    lines = [
        f"Prompt: {end.prompt_tokens} tokens{cached}, "
        f"{end.prompt_tokens_per_second:.1f} tokens per second",
        f"Generation: {end.generated_tokens} tokens, {end.tokens_per_second:.1f} tokens per second",
        f"Stopped at: {_REASONS.get(end.reason) or repr(end.stop_string)}",
        f"Peak memory: {amount(end.peak_memory_bytes)}",
        f"Computed in: {answer.dtype}",
    ]
    if settings.temp:
        lines.append(f"Seed: {end.seed}")
    if end.draft_tokens:
        accepted, drafted = end.accepted_draft_tokens, end.draft_tokens
        lines.append(f"Draft tokens accepted: {accepted} of {drafted}, {accepted / drafted:.0%}")
    if settings.save_prompt_cache:
        lines.append(f"Prompt cache: {settings.save_prompt_cache}")
    display.say("\n".join(lines), "dim")


def _with_probability(token: Candidate | None) -> str:
    return "nothing" if token is None else f"{token.text!r} ({math.exp(token.logprob):.1%})"


def _print(message: str) -> None:
    print(printable(message) if sys.stdout.isatty() else message, end="", flush=True)
