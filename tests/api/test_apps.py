"""What a chat app needs: tokens, loading in the background, several chats, and seeds."""

import asyncio
import shutil
import threading

import pytest

import distq
from tests import tiny
from tests.generate.answers import ask, chat


@pytest.fixture
def source(make_model):
    return make_model(dtype="float32", chat=True, max_position_embeddings=640)


def test_the_vocabulary_alone_counts_what_generate_reads(source, tmp_path):
    bare = shutil.copytree(
        source, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    words, model, text = distq.load_vocabulary(bare), distq.load(source), " dame é 🙂 .\n"
    assert words.detokenize(words.tokenize(text)) == text
    assert words.tokenize(text, special_tokens=True) == [0, *model.tokenize(text)]
    assert (words.size, words.context_length) == (tiny.VOCABULARY, 640)
    parts = [{"role": "user", "content": [{"type": "text", "text": "da"}, "me"]}]
    ids, whole = words.prompt_ids(parts), ask(model, "dame")
    assert words.detokenize(ids) == chat("dame")
    assert words.count_tokens("dame") == whole.ending.prompt_tokens
    assert ask(model, ids).ids == ask(model, parts).ids == whole.ids


def test_loading_tells_its_progress_and_can_be_cancelled(source):
    seen, waiting, cancelled = [], threading.Event(), threading.Event()
    asyncio.run(distq.load_async(source, on_progress=lambda *told: seen.append(told)))
    assert seen == sorted(seen) and seen[0][0] == 0 and seen[-1][0] == seen[-1][1] > 10**6
    with pytest.raises(distq.DistqError, match="cancelled"):
        distq.load(source, on_progress=lambda *_: False)

    def stall(*told):
        seen.append(told)
        waiting.set()
        cancelled.wait(20)

    async def give_up():
        task = asyncio.ensure_future(distq.load_async(source, on_progress=stall))
        while not waiting.is_set():
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    seen.clear()
    asyncio.run(give_up())
    assert len(seen) == 1


def test_a_draft_model_comes_and_goes(source):
    model = distq.load(source)
    plain = ask(model, "dame", num_draft_tokens=3)
    model.set_draft_model(source)
    begun, drafted = model.generate("dame", max_tokens=16), ask(model, "dame", num_draft_tokens=3)
    model.set_draft_model(None)
    assert drafted.ids == plain.ids == [chunk.tokens[0].id for chunk in begun]
    after = ask(model, "dame", num_draft_tokens=3)
    assert plain.ending.draft_tokens == after.ending.draft_tokens == 0 < drafted.ending.draft_tokens


@pytest.mark.parametrize(("memory", "kept"), [("2GB", True), ("100kB", False)])
def test_chats_that_alternate_keep_their_caches_within_the_bound(source, memory, kept):
    model, fresh = distq.load(source, cache_memory=memory), distq.load(source)
    system = {"role": "system", "content": tiny.prose(10, 9)}
    chats = [[system, {"role": "user", "content": tiny.prose(20, seed)}] for seed in (1, 2)]
    firsts = [ask(model, messages, 4) for messages in chats]
    assert firsts[1].ending.cached_tokens > 10  # the system's turn
    for messages, first in zip(chats, firsts, strict=True):
        messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        second = ask(model, messages, 4)
        assert (second.ending.cached_tokens >= first.ending.prompt_tokens) == kept
        assert second.ids == ask(fresh, messages, 4).ids


def test_fresh_seeds_are_reported_and_live_answers_do_not_share_theirs(source):
    model, options = distq.load(source), {"temp": 2.0, "max_tokens": 12}
    live = [model.generate("dame", seed=None, **options) for _ in range(2)]
    for answer, chunks in zip(live, zip(*zip(*live, strict=False), strict=True), strict=True):
        alone = ask(model, "dame", seed=answer.seed, **options)
        assert [chunk.tokens[0].id for chunk in chunks] == alone.ids[: len(chunks)]
        assert alone.ending.seed == answer.seed
    assert live[0].seed != live[1].seed
