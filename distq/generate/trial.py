"""A short greedy answer from a checkpoint as stock mlx-lm runs it.

Scoring expands the weights to float32 and has no cache. Here they stay packed, activations keep
the stored dtype, and tokens pass through the KV cache, so overflows and loading faults show.
"""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generate_step

from distq.errors import DistqError, UsageError, first_line
from distq.generate.prompts import prompt_tokens
from distq.generate.runtime import evaluated
from distq.settings.generate import Request
from distq.sources.folder import ModelFolder
from distq.sources.loading import Tokenizer, load_tokenizer, load_whole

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
    """failure: what went wrong, after the answers so far. skipped: why it was not run."""

    answers: list[Answer]
    failure: str | None = None
    skipped: str | None = None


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


def run_trial(folder: ModelFolder, trusted: bool, prompts: list[Prompt], max_tokens: int) -> Trial:
    tokenizer = load_tokenizer(folder, trusted)
    answers = []
    try:
        model = evaluated(load_whole(folder, trusted))
        for prompt in prompts:
            room = (folder.context_length or 2**32) - len(prompt.tokens)
            tokens, finite = _greedy(model, tokenizer, prompt, min(max_tokens, room))
            answers.append(Answer(prompt.text, tokenizer.decode(tokens)))
            if not finite:
                return Trial(
                    answers,
                    f"Its logits are not finite at token {len(tokens) + 1}. If its perplexity is "
                    "finite, float16 overflows: quantize with --dtype bfloat16.",
                )
    except DistqError as error:
        return Trial(answers, str(error))
    except Exception as error:  # a model's own code raises many kinds
        return Trial(answers, f"mlx-lm stopped: {first_line(error)}.")
    return Trial(answers)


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
