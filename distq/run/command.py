"""The command that makes a checkpoint again, as its card gives it: with no local path."""

from dataclasses import replace
from pathlib import Path

from distq.calibration.corpus import Corpus
from distq.calibration.locating import public_entries
from distq.plan.planning import Plan
from distq.run.fingerprint import NO_EFFECT
from distq.settings import QuantizeSettings
from distq.settings.checks import as_flags
from distq.sources.folder import LOCAL, ModelFolder

# These change no byte, yet the job does not start without them.
_CONSENTS = ("trust_remote_code", "allow_misreading")


def of(settings: QuantizeSettings, folder: ModelFolder, plan: Plan, corpus: Corpus) -> list[str]:
    """It spells out what the job settled by itself, as the network and the machines allowed."""
    layout = plan.sharing.layout
    unset = {name: getattr(QuantizeSettings, name) for name in (*NO_EFFECT, "context", "parallel")}
    unset = {name: default for name, default in unset.items() if name not in _CONSENTS}
    adapter = settings.adapter_path and Path(settings.adapter_path).expanduser().resolve().name
    public = replace(
        settings,
        **unset,
        data=public_entries(settings) or ("self" if corpus.name == "self" else None),
        adapter_path=adapter,
    )
    words = ["distq", "quantize", f"--model={folder.public_name.removeprefix(LOCAL)}"]
    words += [f"--revision={folder.revision}"] if folder.revision else []
    words += as_flags(public, skip="model")
    if (ranks := max(len(layout.ranks), len(layout.cuts) + 1)) == 1:
        return words
    shares = layout.shares if len(layout.shares) == ranks else [1] * ranks
    sharing = f"--parallel={'blocks' if layout.cuts else 'data'}"
    return ["mpirun", "-n", str(ranks), *words, sharing, f"--shares={','.join(map(str, shares))}"]
