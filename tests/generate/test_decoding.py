import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tuner.utils import linear_to_lora_layers

import distq
from tests import stock, tiny
from tests.generate.answers import ask, chat, stock_ids

LONG = tiny.prose(30, seed=3)


def test_greedy_tokens_are_stocks_with_a_draft_and_with_a_reused_cache(model, checkpoint):
    expected = stock_ids(checkpoint, chat(LONG))
    plain = ask(model, LONG)
    assert plain.ids == expected and plain.ending.cached_tokens == plain.ending.draft_tokens == 0

    drafted = ask(model, LONG, num_draft_tokens=3)
    accepted = sum(token.from_draft for token in drafted.tokens)
    assert drafted.ids == expected
    assert 0 < accepted == drafted.ending.accepted_draft_tokens < drafted.ending.draft_tokens
    assert drafted.ending.cached_tokens == drafted.ending.prompt_tokens - 1

    for drafts, other in ((2, LONG[:70] + " dame"), (0, LONG + plain.text)):
        found = ask(model, other, num_draft_tokens=drafts)
        assert found.ids == stock_ids(checkpoint, chat(other))
        assert 20 < found.ending.cached_tokens < found.ending.prompt_tokens - 1


@pytest.mark.parametrize("drafts", [0, 3])
def test_an_abandoned_answer_leaves_a_cache_that_holds_its_tokens(model, checkpoint, drafts):
    options = {"ignore_chat_template": True, "num_draft_tokens": drafts}
    # These tokens are whole words, so the answer's text leads back to them.
    words = {"type": "string", "pattern": "^( [a-z]{2,6})+$"}
    answer = model.generate("dame", json_schema=words, **options)
    said = "dame" + "".join(next(answer).text for _ in range(5))
    del answer
    found = ask(model, said + " ke", **options)
    assert found.ids == stock_ids(checkpoint, f"<s>{said} ke") and found.ending.cached_tokens > 5


def test_a_model_that_drafts_for_itself_is_always_right(checkpoint):
    ending = ask(distq.load(checkpoint, draft_model=checkpoint), "dame", 10, 3).ending
    assert ending.accepted_draft_tokens == ending.draft_tokens == 8


def test_sampling_and_the_repetition_penalty_are_stocks(model, checkpoint, request):
    mx.disable_compile()  # on a CPU each of these samplers would wait for the C++ compiler
    request.addfinalizer(mx.enable_compile)
    sampling = {"temp": 0.9, "top_p": 0.9, "top_k": 30, "min_p": 0.1, "min_tokens_to_keep": 3}
    expected = stock_ids(checkpoint, chat("dame"), seed=7, sampler=make_sampler(**sampling))
    assert ask(model, "dame", seed=7, **sampling).ids == expected

    # The window reaches back into the prompt, which here comes from the cache.
    prompt = "".join(map(chr, range(33, 127)))
    penalty = {"repetition_penalty": 3.0, "repetition_context_size": 100}
    expected = stock_ids(
        checkpoint, chat(prompt), logits_processors=make_logits_processors(**penalty)
    )
    assert ask(model, prompt).ids != expected
    assert ask(model, prompt, **penalty).ids == expected
    assert ask(model, prompt, num_draft_tokens=3, **penalty).ids == expected


def test_log_probabilities_are_those_of_a_whole_forward_pass(model, checkpoint):
    found = ask(model, "dame", 6, 2, top_logprobs=10, temp=1.0)
    prompt = mlx_lm.load(str(checkpoint))[1].encode(chat("dame"), add_special_tokens=False)
    rows = stock.log_probs(checkpoint, [prompt + found.ids])[0, len(prompt) - 1 : -1]
    for token, row in zip(found.tokens, rows, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-3)
        assert [rival.id for rival in token.top] == np.argsort(-row)[:10].tolist()


def test_each_reason_for_stopping_is_named(model):
    whole = ask(model, "dame")
    assert whole.ending.reason == "length" and whole.ending.generated_tokens == 16
    ended = ask(model, "dame", extra_eos_token=[str(whole.ids[4])])
    assert (
        ended.ending.reason == "end" and ended.ids == whole.ids[: whole.ids.index(whole.ids[4]) + 1]
    )
    stop = whole.text[7:12]
    stopped = ask(model, "dame", stop=["never said", stop])
    assert (stopped.ending.reason, stopped.ending.stop_string) == ("stop", stop)
    assert stopped.text == whole.text[:7] and len(stopped.ids) < 16


@pytest.mark.parametrize("drafts", [0, 3])
def test_cancelling_takes_one_prompt_chunk_or_one_token(model, checkpoint, drafts):
    seen = []

    def watch(done, total):
        seen.append((done, total))
        return done < 16

    options = {"prefill_step_size": 8, "num_draft_tokens": drafts}
    found = ask(model, LONG, on_progress=watch, **options)
    total = found.ending.prompt_tokens
    assert seen == [(0, total), (8, total), (16, total)]
    assert found.ending.reason == "cancelled" and found.ids == []

    seen.clear()
    answer = model.generate(LONG, on_progress=lambda done, _: seen.append(done), **options)
    first = [next(answer), next(answer)]
    answer.cancel()
    (last,) = answer
    assert last.tokens == () and last.ending.reason == "cancelled"
    assert [chunk.tokens[0].id for chunk in first] == stock_ids(checkpoint, chat(LONG), 2)
    assert seen == [*range(16, total - 1, 8), total - 1, total]


def test_two_answers_can_be_drawn_in_turns(model):
    expected = [ask(model, prompt, 8).ids for prompt in ("dame", LONG)]
    pairs = list(zip(*(model.generate(p, max_tokens=8) for p in ("dame", LONG)), strict=True))
    assert [[pair[side].tokens[0].id for pair in pairs] for side in (0, 1)] == expected


def test_a_limited_and_a_quantized_cache_are_stocks(model, checkpoint):
    plain = ask(model, LONG).ids
    rotating = [RotatingKVCache(12, keep=4) for _ in range(2)]
    expected = stock_ids(checkpoint, chat(LONG), prompt_cache=rotating)
    for _ in range(2):  # a cache that has wrapped round cannot be reused
        assert ask(model, LONG, max_kv_size=12).ids == expected != plain

    coarse = {"kv_bits": 3, "kv_group_size": 32, "quantized_kv_start": 0}
    assert ask(model, LONG, **coarse).ids == stock_ids(checkpoint, chat(LONG), **coarse) != plain
    assert ask(model, LONG).ids == plain
    late = coarse | {"quantized_kv_start": 5 + ask(model, LONG, 1).ending.prompt_tokens}
    for drafts in (0, 3):
        assert ask(model, LONG, 16, drafts, **late).ids == ask(model, LONG, 16, drafts, **late).ids


def test_an_adapter_is_applied_as_stock_applies_it(checkpoint, source, tmp_path):
    tuned = mlx_lm.load(str(checkpoint))[0]
    tuned.freeze()
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.5}
    linear_to_lora_layers(tuned, 2, lora)
    mx.random.seed(0)
    trained = tree_flatten(tuned.trainable_parameters())
    weights = {name: 0.1 * mx.random.normal(array.shape) for name, array in trained}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    config = {"num_layers": 2, "lora_parameters": lora}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    reference = mlx_lm.load(str(checkpoint), adapter_path=str(tmp_path))[0]
    found = ask(distq.load(checkpoint, adapter_path=tmp_path), "dame").ids
    assert found == stock_ids(checkpoint, chat("dame"), model=reference)
    assert found != stock_ids(checkpoint, chat("dame"))


def test_a_draft_with_other_tokens_is_refused_though_it_has_as_many(checkpoint, source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    tiny.save_tokenizer(other, seed=5)
    with pytest.raises(distq.DistqError, match="another vocabulary"):
        distq.load(checkpoint, draft_model=other)


def test_output_that_is_not_finite_is_an_error(source, tmp_path):
    broken = shutil.copytree(source, tmp_path / "broken")
    weights = mx.load(str(source / "model.safetensors"))
    weights["model.norm.weight"] *= mx.nan
    mx.save_safetensors(str(broken / "model.safetensors"), weights)
    with pytest.raises(distq.DistqError, match="not finite"):
        ask(distq.load(broken), "dame")
