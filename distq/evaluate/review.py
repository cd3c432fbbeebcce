"""The review that ends a job and `verify` alike: a short generation, the gates, the contract."""

from dataclasses import dataclass, field, replace

import numpy as np

from distq.backend import device
from distq.calibration.corpus import Reader, window_length
from distq.checkpoint.contract import violations
from distq.errors import DistqError
from distq.evaluate import gates, page, positions
from distq.evaluate.behaviour import Behaviour, Examination
from distq.evaluate.parts import worst_part
from distq.evaluate.quality import too_few_tokens
from distq.evaluate.report import Findings, VerifyReport
from distq.events import Info, Listener, Notice, amount
from distq.generate.trial import Prompt, Trial, encode_prompts, run_trial
from distq.settings.data import SCORING_LENGTH, DataSettings
from distq.settings.gates import GateSettings
from distq.sources.folder import ModelFolder

_ROOM_TO_RUN = 1.1  # of the weights, for the cache and activations
NOT_ASKED = Trial([], skipped="No check was asked for.")
_ONLY_SCORED = Trial([], skipped="A GGUF file is only scored.")


@dataclass(frozen=True)
class Reviewer:
    """Made before the work, so that a wrong path or prompt does not wait for its end.

    Rank 0 alone uses its methods. It asks every model the same tokens.
    """

    settings: GateSettings
    prompts: list[Prompt]
    trusted: bool
    source: ModelFolder | None = None
    source_generation: Trial | None = None
    source_answers: list[list[int]] = field(default_factory=list)

    @staticmethod
    def prepare(
        settings: GateSettings, folder: ModelFolder, trusted: bool, asks: bool
    ) -> "Reviewer":
        """asks: whether to generate, which loads the whole checkpoint."""
        page.check_destination(settings.report)
        if settings.needs_answers:
            require_room_to_answer(folder)
        asks = asks and settings.answer_tokens > 0
        return Reviewer(
            settings, encode_prompts(folder, trusted, settings.prompt) if asks else [], trusted
        )

    def beside(self, source: ModelFolder | None, report: Listener) -> "Reviewer":
        """Return a reviewer that knows the source, and its answers if they are needed."""
        if source is None:
            return self
        shown = None if self.settings.report is None else self._ask(source, report)
        answers = self._answers(source, source, report)
        return replace(self, source=source, source_generation=shown, source_answers=answers)

    def long_window(
        self, data: DataSettings, seed: int, marks: str, scored: np.ndarray | None, report: Listener
    ) -> np.ndarray | None:
        """Text for the long context, clear of the calibration text that `marks` stands for.

        scored: windows that are at hand, which serve if they are enough.
        """
        if self.source is None or "max_context_kl" not in self.settings.behaviour_limits:
            return None
        tokens = min(self.settings.long_context, self.source.context_length or 2**32)
        if scored is not None and (window := positions.long_window(scored, tokens)).size > tokens:
            return window
        length = window_length(self.source, None, SCORING_LENGTH) - 1
        try:
            reader = Reader(self.source, self.trusted, report)
            corpus = reader.in_full(data, -(-(tokens + 1) // length), length, seed, marks)
        except DistqError as error:  # the gate then fails, which must not cost the other figures
            report(Notice(str(error)))
            return None
        return positions.long_window(corpus.windows, tokens)

    def review(
        self,
        found: Findings,
        folder: ModelFolder | None,
        window: np.ndarray | None,
        report: Listener,
    ) -> VerifyReport:
        """folder: None for a GGUF file. window: the long context, if there is one to check."""
        trial, behaviour = self._ask(folder, report) if folder else _ONLY_SCORED, None
        failures = gates.failures(self.settings, found, trial)
        if self.settings.behaviour_limits and folder is None:
            failures.append("Behaviour is checked only in MLX. Verify a GGUF file without it.")
        elif self.settings.behaviour_limits and self.source and folder:
            behaviour = self._behaviour(self.source, folder, window, report)
            failures += gates.of_behaviour(self.settings, behaviour)
        return VerifyReport(
            **vars(found),
            failures=failures,
            behaviour=behaviour,
            problems=violations(folder.path) if folder else [],
            worst_part=worst_part(found.parts),
            generation=trial,
            source_generation=self.source_generation,
            source_revision=self.source.revision if self.source else None,
            source_size_bytes=_stored_bytes(self.source) if self.source else None,
            warning=too_few_tokens(found.quality),
        )

    def _behaviour(
        self, source: ModelFolder, folder: ModelFolder, window: np.ndarray | None, report: Listener
    ) -> Behaviour:
        stretches = []
        if window is not None:
            stretches = positions.kl_by_position(source, folder, window, self.trusted, report)
        ours = self._answers(folder, source, report)
        return self._examination(source).compared(ours, self.source_answers, stretches)

    def _examination(self, source: ModelFolder) -> Examination:
        return Examination.of(
            source, self.trusted, self.settings.prompt, self.settings.answer_length
        )

    def _answers(
        self, folder: ModelFolder, source: ModelFolder, report: Listener
    ) -> list[list[int]]:
        if not self.settings.needs_answers:
            return []
        folder.fetch_weights()
        require_room_to_answer(folder)
        answers = self._examination(source).answers(folder, self.trusted, report)
        device.give_back_memory()
        return answers

    def _ask(self, folder: ModelFolder, report: Listener) -> Trial:
        if not self.prompts:
            return (
                Trial([], skipped="--max-tokens is 0.")
                if self.settings.max_tokens == 0
                else NOT_ASKED
            )
        stored = _stored_bytes(folder) or 0
        needed, room = _ROOM_TO_RUN * stored, max(device.room(), 0)
        if needed > room:
            reason = (
                f"The whole model needs {amount(needed)} of memory, and rank 0 has {amount(room)}."
            )
            return Trial([], skipped=reason)
        report(Info(f"Generating up to {self.settings.answer_tokens} tokens with {folder.name}."))
        return run_trial(folder, self.trusted, self.prompts, self.settings.answer_tokens, report)


def require_room_to_answer(folder: ModelFolder) -> None:
    needed = _ROOM_TO_RUN * (_stored_bytes(folder) or folder.bytes_to_download())
    if needed > (room := max(device.room(), 0)):
        raise DistqError(
            f"The behaviour checks load all of {folder.name}, which needs {amount(needed)}, and "
            f"rank 0 has {amount(room)}. Raise --max-memory, or give only --max-context-kl, or "
            "compare with an 8-bit checkpoint through distq verify --source."
        )


def _stored_bytes(folder: ModelFolder) -> int | None:
    """None if the weights are not here, as when a finished job is repeated without them."""
    try:
        return sum(file.stat().st_size for file in folder.stored_files())
    except DistqError:
        return None
