import json
import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest

from distq.cluster import Cluster
from distq.evaluate.passages import most_changed
from distq.evaluate.quality import summarize
from distq.evaluate.scores import score
from distq.sources.locating import locate
from distq.sources.tokenizer import load_tokenizer
from tests import tiny


@dataclass
class Ends:
    """A stream that has passed every block, with given logits."""

    tokens: dict
    chunk: int = 1000

    @property
    def batches(self):
        return [(window,) for window in self.tokens]

    def position_runs(self, batch):
        return [slice(s, s + self.chunk) for s in range(0, len(self.tokens[batch[0]]), self.chunk)]

    def logits(self, batch, positions):
        return mx.array(self.tokens[batch[0]][positions].astype(np.float32))


def test_chunks_padding_and_the_last_token_do_not_show():
    random = np.random.default_rng(0)
    windows = random.integers(0, 50, (2, 20))
    p, q = random.normal(size=(2, 2, 20, 50))

    def measured(windows, length, chunks=(1000, 1000)):
        streams = (
            Ends(dict(enumerate(x[:, :length])), n) for x, n in zip((p, q), chunks, strict=True)
        )
        return summarize(score(*streams, windows, Cluster()))

    expected = measured(windows, 19)
    assert expected.scored_tokens == 38
    assert measured(windows, 20) == expected
    assert measured(windows, 19, (3, 7)) == expected
    assert measured(np.pad(windows, [(0, 0), (0, 4)], constant_values=-1), 20) == expected


def test_a_checkpoint_with_flat_logits_does_not_agree_by_a_tie():
    p = np.zeros((9, 50))
    p[:, 30] = 1
    quality = summarize(score(Ends({0: p}), Ends({0: 0 * p}), np.zeros((1, 10), int), Cluster()))
    assert (quality.top1_agreement, quality.top5_agreement) == (0, 0)
    assert (quality.perplexity, quality.perplexity_error) == pytest.approx((50, 0))


def test_passages_hold_the_changed_tokens_in_whole_characters(llama):
    tokenizer = load_tokenizer(locate(str(llama)), False)
    text = tiny.prose(80, seed=1) + "日本語 🙂 " + tiny.prose(80, seed=2)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    changed = len(tokenizer.encode(tiny.prose(80, seed=1) + "日本", add_special_tokens=False)) - 2
    p = np.zeros((len(tokens), tiny.VOCABULARY))
    q, windows = p.copy(), np.array([tokens, tokens])
    q[changed - 1, 7], q[5, 9] = 9, 5
    scores = score(Ends({0: p, 1: p}), Ends({0: p, 1: q}), windows, Cluster())
    first, second = most_changed(scores, windows, tokenizer)
    assert (first.window, first.pieces[first.worst].text) == (1, "本")
    assert first.choice == tokenizer.decode([7])
    assert "".join(piece.text for piece in first.pieces) in text
    assert text.startswith("".join(piece.text for piece in second.pieces))


def test_a_record_without_the_newer_figures_still_loads(quantize, verify, llama):
    out, made = quantize(llama, "--preset", "nearest")
    record = json.loads((out / "distq.json").read_text())
    names = ("perplexity", "source_perplexity", "kl", "top1_agreement", "scored_tokens", "verdict")
    old = record["report"]["quality"] = {name: made["quality"][name] for name in names}
    (out / "distq.json").write_text(json.dumps(record))
    _, again = quantize(llama, "--preset", "nearest", "--report", out.with_suffix(".html"))
    assert old.items() <= again["quality"].items()
    assert again["quality"]["kl_p99"] is None
    assert f"{old['kl']:.4f}" in out.with_suffix(".html").read_text()
    assert math.isfinite(verify(out)[1]["quality"]["kl_p99"])
