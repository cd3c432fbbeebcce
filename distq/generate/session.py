"""A model that answers requests. Each is checked first, before the weights where that can be."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_lm.generate import generation_stream, wired_limit
from mlx_lm.sample_utils import make_repetition_penalty, make_sampler

from distq.errors import DistqError, UsageError
from distq.events import Listener, Notice
from distq.generate import cache_files, caches, schema
from distq.generate.answer import Chunks, Watch, answer
from distq.generate.caches import Cache
from distq.generate.decoding import (
    Cancelled,
    Processor,
    Steps,
    Task,
    decode,
    identified,
    seeded,
    take_in,
)
from distq.generate.prompts import prompt_tokens
from distq.generate.recent import RecentCaches
from distq.generate.runtime import Loading, computes_in, laid_out_for_one_token, load_for_generation
from distq.generate.vision import VisionModel
from distq.generate.vocabulary import Words
from distq.settings import flag
from distq.settings.generate import NO_LIMIT, Request
from distq.sources.identity import identity

_ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")


class Session:
    """cache_memory: see `RecentCaches`."""

    def __init__(
        self,
        name: str,
        report: Listener,
        *,
        adapter_path: str | None = None,
        draft_model: str | None = None,
        vision: bool = False,
        trusted: bool = False,
        cache_memory: int = 0,
    ) -> None:
        self.name, self._report, self._trusted = name, report, trusted
        self.words = Words(name, trusted)
        self._folder, self._tokenizer = self.words.folder, self.words.tokenizer
        self._adapter = None if adapter_path is None else Path(adapter_path).expanduser()
        if self._adapter and not all((self._adapter / file).is_file() for file in _ADAPTER_FILES):
            raise DistqError(
                f"{adapter_path} is not a folder with {' and '.join(_ADAPTER_FILES)}. "
                "Check --adapter-path."
            )
        self._sees, self._recent = vision, RecentCaches(cache_memory)
        self._draft = None if draft_model is None else self.new_draft(draft_model)
        self._vision = VisionModel(self._folder, self._adapter, trusted, report) if vision else None
        self._model: Any = None

    def new_draft(self, name: str) -> "Session":
        if self._sees:
            raise UsageError("A vision model takes no draft model. Drop one of the two.")
        draft = Session(name, self._report, trusted=self._trusted)
        self.words.require_same(draft.words, "--draft-model")
        return draft

    def use_draft(self, draft: "Session | None") -> None:
        """Answers that have been asked for keep the one that they had."""
        self._draft = draft
        self._recent.forget_drafts()

    def download(self) -> None:
        """Fetch the weights. This needs no MLX, so any thread may wait for it."""
        self._folder.fetch_weights()
        if self._draft:
            self._draft.download()

    def load_weights(self, progress: Loading | None = None) -> None:
        """progress: follows this model. A draft model is small, and comes first."""
        if self._draft:
            self._draft.load_weights()
        if self._model is None and self._vision:
            self._model = laid_out_for_one_token(self._vision.load(progress))
        elif self._model is None:
            given = self._folder, self._trusted, self._report, self._adapter, progress
            self._model = laid_out_for_one_token(load_for_generation(*given))

    @property
    def dtype(self) -> str:
        return computes_in(self._model)

    @functools.cached_property
    def _grammar_vocabulary(self) -> Any:
        return schema.grammar_vocabulary(self._tokenizer)

    @functools.cached_property
    def _owner(self) -> cache_files.Owner:
        digest = hashlib.sha256(identity(self._folder)["model"].encode())
        if self._adapter is not None:
            for file in _ADAPTER_FILES:
                digest.update((self._adapter / file).read_bytes())
        return cache_files.Owner(self.name, self._folder, self._adapter, digest.hexdigest()[:16])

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
            with wired_limit(self._model, [generation_stream]):
                yield from answer(steps, task, self._tokenizer, ends, watch)

        return chunks()

    def _ends(self, request: Request) -> set[int]:
        ends = set(self._tokenizer.eos_token_ids)
        vocabulary = self._tokenizer.get_vocab() if request.extra_eos_token else {}
        for token in request.extra_eos_token:
            found = int(token) if str(token).isdecimal() else vocabulary.get(token)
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
        if request.temp:
            sampler = seeded(sampler, request.seed or 0)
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
        self.words.require_known(new)
        if not new:
            raise DistqError("The prompt has no tokens for this model. Give some text.")
        task = self._task(request, stored + new, watch)
        save = self._saver(task, stored)

        self.load_weights()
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
        reusable = task.request.prompt_cache_file is None
        if reusable:
            cache, drafts = self._recent.take(task.prompt[:-1], cache, drafts)
        try:
            save(cache)
            if task.max_tokens:
                yield from decode(task, cache, drafts)
        except BaseException as error:
            reusable &= isinstance(error, GeneratorExit | Cancelled)
            raise
        finally:
            if reusable:
                self._recent.keep(cache, drafts, len(task.prompt))
