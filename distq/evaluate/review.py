"""The review that ends a job and `verify` alike: a short generation, the gates, the contract."""

from dataclasses import dataclass, replace

from distq.backend import device
from distq.checkpoint.contract import violations
from distq.errors import DistqError
from distq.evaluate import gates, page
from distq.evaluate.parts import worst_part
from distq.evaluate.quality import too_few_tokens
from distq.evaluate.report import Findings, VerifyReport
from distq.events import Info, Listener, amount
from distq.generate.trial import Prompt, Trial, encode_prompts, run_trial
from distq.settings.gates import GateSettings
from distq.sources.folder import ModelFolder

_ROOM_TO_RUN = 1.1  # of the weights, for the cache and activations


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

    @staticmethod
    def prepare(
        settings: GateSettings, folder: ModelFolder, trusted: bool, asks: bool
    ) -> "Reviewer":
        """asks: whether to generate, which loads the whole checkpoint."""
        page.check_destination(settings.report)
        asks = asks and settings.answer_tokens > 0
        return Reviewer(
            settings, encode_prompts(folder, trusted, settings.prompt) if asks else [], trusted
        )

    def beside(self, source: ModelFolder | None, report: Listener) -> "Reviewer":
        """With the source, and its answers if a page is to show them."""
        if source is None or self.settings.report is None:
            return replace(self, source=source)
        return replace(self, source=source, source_generation=self._ask(source, report))

    def review(self, found: Findings, folder: ModelFolder, report: Listener) -> VerifyReport:
        trial = self._ask(folder, report)
        return VerifyReport(
            **vars(found),
            failures=gates.failures(self.settings, found.quality, found.source is not None, trial),
            problems=violations(folder.path),
            worst_part=worst_part(found.parts),
            generation=trial,
            source_generation=self.source_generation,
            source_revision=self.source.revision if self.source else None,
            source_size_bytes=_stored_bytes(self.source) if self.source else None,
            warning=too_few_tokens(found.quality),
        )

    def _ask(self, folder: ModelFolder, report: Listener) -> Trial:
        if not self.prompts:
            return Trial([], skipped="--max-tokens is 0.")
        stored = _stored_bytes(folder) or 0
        needed, room = _ROOM_TO_RUN * stored, max(device.room(), 0)
        if needed > room:
            reason = (
                f"The whole model needs {amount(needed)} of memory, and rank 0 has {amount(room)}."
            )
            return Trial([], skipped=reason)
        report(Info(f"Generating up to {self.settings.answer_tokens} tokens with {folder.name}."))
        return run_trial(folder, self.trusted, self.prompts, self.settings.answer_tokens, report)


def _stored_bytes(folder: ModelFolder) -> int | None:
    """None if the weights are not here, as when a finished job is repeated without them."""
    try:
        return sum(file.stat().st_size for file in folder.weight_files())
    except DistqError:
        return None
