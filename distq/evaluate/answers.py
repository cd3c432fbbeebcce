"""The last check: a short generation on rank 0, if the model fits there."""

from dataclasses import dataclass

from distq.backend import device
from distq.events import Info, Listener, amount
from distq.generate.trial import Prompt, Trial, encode_prompts, run_trial
from distq.models.folder import ModelFolder
from distq.settings.gates import GateSettings

_ROOM_TO_RUN = 1.1  # of the weights, for the cache and activations


@dataclass(frozen=True)
class Examiner:
    """Asks every model the same tokens. Rank 0 alone uses its methods."""

    prompts: list[Prompt]
    max_tokens: int
    trusted: bool

    @staticmethod
    def prepare(settings: GateSettings, folder: ModelFolder, trusted: bool) -> "Examiner":
        count = settings.answer_tokens
        prompts = encode_prompts(folder, trusted, settings.prompt) if count else []
        return Examiner(prompts, count, trusted)

    def ask(self, folder: ModelFolder, report: Listener) -> Trial:
        if not self.max_tokens:
            return Trial([], skipped="--max-tokens is 0.")
        stored = sum(file.stat().st_size for file in folder.weight_files())
        needed, room = _ROOM_TO_RUN * stored, device.memory_per_rank()
        if needed > room:
            reason = (
                f"The whole model needs {amount(needed)} of memory, and rank 0 has {amount(room)}."
            )
            return Trial([], skipped=reason)
        report(Info(f"Generating up to {self.max_tokens} tokens with {folder.name}."))
        return run_trial(folder, self.trusted, self.prompts, self.max_tokens)
