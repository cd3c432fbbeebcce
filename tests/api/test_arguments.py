"""Whatever is passed, the answer is a result or a DistqError, and the error comes at the call."""

import asyncio
import contextlib
import inspect
import math
import pydoc
import random
from pathlib import Path

import numpy as np
import pytest

import distq
from distq.settings import QuantizeSettings, VerifySettings

NEVER_RIGHT = [object(), 1j, b"x", [[]], [None], [object()], 10**30, type]
ODD = [None, True, -1, 0, 2**32, -0.5, 1.5, math.nan, math.inf, "", " ", "x", "\0", "\ud800", "{"]
ODD += [[], [""], ["\0"], [-1], [10**9], [1.5], {}, {1: 2}, {"a": object()}, [{}], Path("absent")]
ODD += [np.zeros((2, 2)), np.float32(0.5), len, "x" * 5000, [{"role": 1, "content": 2}]]
ODD += [[{"role": "user", "content": parts}] for parts in (None, [1], [{}], [{"type": "image"}])]
ODD += [[{"role": "user", "content": "x", "more": object()}], [1, {"role": "user"}]]


@pytest.fixture
def calls(make_model, text_file, tmp_path, monkeypatch):
    """Each function, with arguments that work."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = make_model(dtype="float32", chat=True, max_position_embeddings=640)
    model, named = distq.load(source), {"model": source}
    # A job that is accepted stops here: what it makes of its model and data has its own tests.
    monkeypatch.setattr("distq.commands.quantize", stop)
    monkeypatch.setattr("distq.commands.dry_run", stop)
    monkeypatch.setattr("distq.verification.compare", stop)
    return {
        model.generate: {"prompt": "dame", "max_tokens": 2},
        model.prompt_ids: {"prompt": "dame"},
        model.count_tokens: {"prompt": "dame"},
        model.tokenize: {"text": "dame"},
        model.detokenize: {"ids": [5]},
        model.set_draft_model: {"model": None},
        **dict.fromkeys([distq.load, distq.load_async, distq.load_vocabulary], named),
        **dict.fromkeys([distq.quantize, distq.dry_run], named | {"data": text_file}),
        distq.verify: {"checkpoint": source},
    }


def stop(*_):
    raise distq.DistqError("accepted")


def test_a_value_of_the_wrong_type_is_named(calls):
    for function, sound in calls.items():
        for name in [*inspect.signature(function).parameters, "misspelt"]:
            for value in NEVER_RIGHT:
                if not (name == "on_progress" and value is type):
                    with pytest.raises(distq.UsageError, match=name):
                        function(**sound | {name: value})


def test_an_odd_value_works_or_is_refused_at_the_call(calls):
    chance = random.Random(0)
    for function, sound in calls.items():
        loads = function.__name__.startswith(("load", "set"))
        for name in inspect.signature(function).parameters:
            for value in chance.sample(ODD, 12) if loads else ODD:
                try:
                    result = function(**sound | {name: value})
                except distq.DistqError:
                    continue
                except Exception as error:
                    pytest.fail(f"{function.__name__}({name}={value!r:.40}): {error!r:.200}")
                if isinstance(result, distq.Generation):
                    assert next(result).tokens, (name, value)
                elif inspect.iscoroutine(result):
                    with contextlib.suppress(distq.DistqError):  # files are read once it is awaited
                        asyncio.run(result)


@pytest.mark.parametrize("name", ["stop", "max_tokens", "temp"])
def test_none_is_refused_where_it_has_no_meaning(llama, name):
    with pytest.raises(distq.UsageError, match=f"{name} cannot be None"):
        distq.load(llama).generate("dame", **{name: None})


def test_numbers_paths_and_lists_of_other_kinds_are_taken(llama):
    model = distq.load(llama)
    odd = {"max_tokens": np.int64(3), "temp": 1, "stop": {"zz"}, "extra_eos_token": iter([7])}
    plain = {"max_tokens": 3, "temp": 1.0, "stop": "zz", "extra_eos_token": "7"}
    one, other = ([c.tokens for c in model.generate("dame", **given)] for given in (odd, plain))
    assert [t.id for (t,) in one] == [t.id for (t,) in other]


def test_help_shows_the_real_arguments(llama):
    shown = pydoc.render_doc(distq.load(llama).generate)
    assert "max_tokens: int = 100" in shown and "fields" not in shown and "self" not in shown
    for function, settings in ((distq.quantize, QuantizeSettings), (distq.verify, VerifySettings)):
        assert inspect.signature(function).parameters == inspect.signature(settings).parameters
