"""A model that answers requests. Each is checked first, before the weights where that can be."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, wired_limit
from mlx_lm.sample_utils import make_repetition_penalty, make_sampler

from distq.errors import DistqError, UsageError
from distq.events import Listener, Notice
from distq.generate import cache_files, caches, schema
from distq.generate.answer import Chunks, Watch, answer
from distq.generate.caches import Cache
from distq.generate.decoding import Cancelled, Processor, Steps, Task, decode, identified, take_in
from distq.generate.prompts import prompt_tokens
from distq.generate.runtime import laid_out_for_one_token, load_for_generation
from distq.generate.vision import VisionModel
from distq.settings import flag
from distq.settings.generate import NO_LIMIT, Request
from distq.sources.folder import locate
from distq.sources.identity import identity
from distq.sources.loading import load_tokenizer

_ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")


class Session:
    def __init__(
        self,
        name: str,
        report: Listener,
        *,
        adapter_path: str | None = None,
        draft_model: str | None = None,
        vision: bool = False,
        trusted: bool = False,
    ) -> None:
        self.name, self._report, self._trusted = name, report, trusted
        self._folder = locate(name)
        self._tokenizer = load_tokenizer(self._folder, trusted)
        self._adapter = None if adapter_path is None else Path(adapter_path).expanduser()
        if self._adapter and not all((self._adapter / file).is_file() for file in _ADAPTER_FILES):
            raise DistqError(
                f"{adapter_path} is not a folder with {' and '.join(_ADAPTER_FILES)}. "
                "Check --adapter-path."
            )
        self._draft = None
        if draft_model is not None:
            if vision:
                raise UsageError("A vision model takes no draft model. Drop one of the two.")
            self._draft = Session(draft_model, report, trusted=trusted)
            self.require_same_vocabulary(self._draft, "--draft-model")
        self._vision = VisionModel(self._folder, self._adapter, trusted, report) if vision else None
        self._idle_cache: Cache | None = None

    def require_same_vocabulary(self, other: "Session", given_as: str) -> None:
        if self._tokenizer.get_vocab() != other._tokenizer.get_vocab():
            raise DistqError(
                f"{other.name} has another vocabulary than {self.name}. "
                f"Give {given_as} a model with the same tokenizer."
            )

    def load_weights(self) -> None:
        _ = self._model, self._draft and self._draft._model

    @functools.cached_property
    def _model(self) -> Any:
        if self._vision is not None:
            return laid_out_for_one_token(self._vision.model)
        model = load_for_generation(self._folder, self._trusted, self._report, self._adapter)
        return laid_out_for_one_token(model)

    @functools.cached_property
    def _grammar_vocabulary(self) -> Any:
        return schema.grammar_vocabulary(self._tokenizer)

    @functools.cached_property
    def _owner(self) -> cache_files.Owner:
        digest = hashlib.sha256(identity(self._folder)["model"].encode())
        if self._adapter is not None:
            for file in _ADAPTER_FILES:
                digest.update((self._adapter / file).read_bytes())
        return cache_files.Owner(self.name, self._folder, digest.hexdigest()[:16])

    def generate(self, request: Request, watch: Watch) -> Chunks:
        """Raises here for a bad request. The work is done as the chunks are drawn."""
        ends = self._ends(request)
        if self._draft is None:
            request = dataclasses.replace(request, num_draft_tokens=0)
        if self._vision is None:
            task, steps = self._text_steps(request, watch)
        else:
            for field in ("max_kv_size", "prompt_cache_file", "save_prompt_cache"):
                if getattr(request, field) is not None:
                    raise UsageError(f"A vision model runs without {flag(field)}. Drop it.")
            inputs = self._vision.inputs(request)
            task = self._task(request, inputs["input_ids"][0].tolist(), watch)
            steps = self._vision.decode(task, inputs)
        self.load_weights()

        def chunks() -> Chunks:
            mx.random.seed(request.seed)
            with wired_limit(self._model, [generation_stream]):
                yield from answer(steps, task, self._tokenizer, ends, watch)

        return chunks()

    def _ends(self, request: Request) -> set[int]:
        ends = set(self._tokenizer.eos_token_ids)
        vocabulary = self._tokenizer.get_vocab() if request.extra_eos_token else {}
        for token in request.extra_eos_token:
            found = int(token) if token.isdecimal() else vocabulary.get(token)
            if found not in vocabulary.values():
                raise DistqError(
                    f"--extra-eos-token {token} is no token of {self.name}. For text, use --stop."
                )
            ends.add(found)
        return ends

    def _task(self, request: Request, prompt: list[int], watch: Watch) -> Task:
        size = len(self._tokenizer)
        for field in ("top_k", "min_tokens_to_keep"):
            if getattr(request, field) >= size:
                raise UsageError(
                    f"{flag(field)} {getattr(request, field)} is out of range. "
                    f"Give less than the vocabulary's {size:,}."
                )
        processors: list[Processor] = []
        if (penalty := request.repetition_penalty) != 1:
            processors.append(make_repetition_penalty(penalty, request.repetition_context_size))
        if (wanted := request.read_schema()) is not None:
            grammar, start = schema.grammar_of(wanted), len(identified(prompt))
            processors.append(schema.SchemaMask(grammar, self._grammar_vocabulary, start))
        sampler = make_sampler(
            request.temp, request.top_p, request.min_p, request.min_tokens_to_keep, request.top_k
        )
        progress = functools.partial(watch.advance, total=len(prompt))
        room = self._room(len(prompt), request.max_tokens)
        return Task(request, prompt, room, sampler, processors, progress)

    def _room(self, used: int, wanted: int) -> int:
        context = self._folder.context_length or sys.maxsize
        if used >= context:
            raise DistqError(
                f"The prompt has {used:,} tokens, and the model's context holds {context:,}. "
                "Shorten the prompt."
            )
        if context - used < wanted:
            room = context - used
            self._report(Notice(f"The model's context leaves room for only {room} new tokens."))
        return context - used if wanted == NO_LIMIT else min(wanted, context - used)

    def _text_steps(self, request: Request, watch: Watch) -> tuple[Task, Steps]:
        if request.image:
            raise UsageError("This model was loaded for text. Load it with vision=True.")
        layers, stored = None, list[int]()
        if request.prompt_cache_file is not None:
            layers, stored = cache_files.read(request.prompt_cache_file, self._owner, request)
        new = prompt_tokens(self._tokenizer, request)
        if not new:
            raise DistqError("The prompt has no tokens for this model. Give some text.")
        task = self._task(request, stored + new, watch)
        save = self._saver(task, stored)

        if layers is None:
            fresh = Cache.empty(self._model, request)
        else:
            fresh = cache_files.fitted(layers, list(stored), self._model, request)
        draft = self._draft if request.num_draft_tokens else None
        drafts = None if draft is None else Cache.empty(draft._model, request)
        total = len(task.prompt) + task.max_tokens
        if request.kv_bits and total < request.quantized_kv_start:
            start = request.quantized_kv_start
            self._report(Notice(f"--kv-bits has no effect before --quantized-kv-start {start}."))
        for cache in filter(None, (fresh, drafts)):
            if request.kv_bits and total >= request.quantized_kv_start:
                caches.check_quantizable(cache, request)
            if draft is not None:
                caches.check_draftable(cache, total + request.num_draft_tokens)
        return task, self._run(task, fresh, drafts, save)

    def _saver(self, task: Task, stored: list[int]) -> Callable[[Cache], None]:
        request = task.request
        if request.save_prompt_cache is None:
            return lambda _: None
        path = cache_files.check_destination(request.save_prompt_cache, self._folder)
        tokens = stored + prompt_tokens(self._tokenizer, request, left_open=True)

        def save(cache: Cache) -> None:
            take_in(cache, tokens, task)
            cache_files.save(path, cache, self._owner)

        return save

    def _run(
        self, task: Task, cache: Cache, drafts: Cache | None, save: Callable[[Cache], None]
    ) -> Steps:
        """The caches are ours alone meanwhile, and are not kept after an error."""
        if task.request.prompt_cache_file is None:
            cache = self._take_cache(cache)
        if self._draft is not None and drafts is not None:
            drafts = self._draft._take_cache(drafts)
        try:
            save(cache)
            if task.max_tokens:
                yield from decode(task, cache, drafts)
        except (GeneratorExit, Cancelled):
            self._keep(cache, drafts)
            raise
        self._keep(cache, drafts)

    def _take_cache(self, fresh: Cache) -> Cache:
        idle, self._idle_cache = self._idle_cache, None
        return idle if idle is not None and idle.form == fresh.form else fresh

    def _keep(self, cache: Cache, drafts: Cache | None) -> None:
        self._idle_cache = cache
        if self._draft is not None and drafts is not None:
            self._draft._idle_cache = drafts
