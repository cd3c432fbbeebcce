"""A short greedy answer from a checkpoint, made as `distq generate` makes it.

Tokens pass through the KV cache, which scoring has not. Where `generate` expands the weights, as on
a CPU, the answer also passes through the model as stock mlx-lm runs it, so that overflows show.
"""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from distq.backend import device
from distq.errors import DistqError, UsageError, first_line
from distq.events import Listener
from distq.generate.prompts import prompt_tokens
from distq.generate.runtime import computes_in, evaluated, laid_out_for_one_token, made_ready
from distq.settings.generate import Request
from distq.sources.folder import ModelFolder
from distq.sources.loading import load_whole
from distq.sources.tokenizer import Tokenizer, load_tokenizer

_QUESTION, _OPENING = "Why is the sky blue?", "The sky is blue because"


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str


@dataclass(frozen=True)
class Trial:
    """failure: what went wrong, after the answers so far. skipped: why it was not run.

    dtype: the float type that the answers were computed in.
    """

    answers: list[Answer]
    failure: str | None = None
    skipped: str | None = None
    dtype: str | None = None


def encode_prompts(folder: ModelFolder, trusted: bool, texts: tuple[str, ...]) -> list[Prompt]:
    """Through the chat template, if there is one. Without texts, a prompt that suits the model."""
    tokenizer = load_tokenizer(folder, trusted)
    texts = texts or (_QUESTION if tokenizer.has_chat_template else _OPENING,)
    remedy = f"Repair the template of {folder.name}, or pass --max-tokens 0."
    prompts = [Prompt(t, prompt_tokens(tokenizer, Request(t), remedy=remedy)) for t in texts]
    longest, context = max(len(prompt.tokens) for prompt in prompts), folder.context_length
    if context is not None and longest >= context:
        raise UsageError(
            f"A prompt has {longest:,} tokens, and the context of {folder.name} holds "
            f"{context:,}. Give a shorter --prompt, or pass --max-tokens 0."
        )
    return prompts


def run_trial(
    folder: ModelFolder, trusted: bool, prompts: list[Prompt], max_tokens: int, report: Listener
) -> Trial:
    tokenizer, spoken, dtype = load_tokenizer(folder, trusted), [], None
    answers: list[Answer] = []

    def overflow(token: int) -> Trial:
        failure = (
            f"Its logits are not finite at token {token + 1}. If its perplexity is "
            "finite, float16 overflows: quantize with --dtype bfloat16."
        )
        return Trial(answers, failure, dtype=dtype)

    try:
        model = laid_out_for_one_token(made_ready(load_whole(folder, trusted), report))
        dtype = computes_in(model)
        for prompt in prompts:
            room = (folder.context_length or 2**32) - len(prompt.tokens)
            tokens, finite = _greedy(model, tokenizer, prompt, min(max_tokens, room))
            answers.append(Answer(prompt.text, tokenizer.decode(tokens)))
            spoken.append(tokens)
            if not finite:
                return overflow(len(tokens))
        if device.on_cpu():
            model = load_whole(folder, trusted)
            for prompt, tokens in zip(prompts, spoken, strict=True):
                if (token := _first_overflow(evaluated(model), prompt, tokens)) is not None:
                    return overflow(token)
    except DistqError as error:
        return Trial(answers, str(error), dtype=dtype)
    except Exception as error:  # a model's own code raises many kinds
        return Trial(answers, f"mlx-lm stopped: {first_line(error)}.", dtype=dtype)
    return Trial(answers, dtype=dtype)


def _first_overflow(model: nn.Module, prompt: Prompt, answer: list[int]) -> int | None:
    cache = make_prompt_cache(model)
    if prompt.tokens[1:]:
        model(mx.array([prompt.tokens[:-1]]), cache=cache)
    logits = model(mx.array([prompt.tokens[-1:] + answer[:-1]]), cache=cache)[0]
    spoilt = mx.isnan(logits).any(-1) | ~mx.isfinite(logits.max(-1))
    return int(mx.argmax(spoilt)) if spoilt.any() else None


def _greedy(
    model: nn.Module, tokenizer: Tokenizer, prompt: Prompt, count: int
) -> tuple[list[int], bool]:
    """The tokens, and whether each came from finite logits."""
    tokens: list[int] = []
    for token, log_shares in generate_step(mx.array(prompt.tokens), model, max_tokens=count):
        if mx.isnan(log_shares).any() or not mx.isfinite(log_shares[token]):
            return tokens, False
        if token in tokenizer.eos_token_ids:
            break
        tokens.append(token)
    return tokens, True
