"""Answers in a form that compares, from distq and from stock mlx-lm."""

from types import SimpleNamespace

import mlx.core as mx
import mlx_lm

from tests import stock


def ask(model, prompt, max_tokens=16, num_draft_tokens=0, **options):
    chunks = list(
        model.generate(prompt, max_tokens=max_tokens, num_draft_tokens=num_draft_tokens, **options)
    )
    assert [chunk.ending for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    tokens = [token for chunk in chunks for token in chunk.tokens]
    return SimpleNamespace(
        text="".join(chunk.text for chunk in chunks),
        tokens=tokens,
        ids=[token.id for token in tokens],
        ending=chunks[-1].ending,
    )


def chat(prompt):
    return f"<s>[user]{prompt}</s>[assistant]"


def stock_ids(folder, text, max_tokens=16, model=None, seed=0, **options):
    tokenizer = mlx_lm.utils.load_tokenizer(folder)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    model = model or stock.float32_model(folder)
    mx.random.seed(seed)
    return [
        s.token for s in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens, **options)
    ]
