"""Judge one type's folder, as `make` wrote it."""

import dataclasses
import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from benchmarks.sweep import stock
from distq.backend.kernels import fast_kernels
from distq.cluster import Cluster
from distq.commands import quantize
from distq.errors import DistqError, first_line
from distq.events import ignore
from distq.settings import QuantizeSettings
from distq.sources import misreadings
from distq.sources.config import as_transformers_reads
from distq.sources.loading import load_whole
from distq.sources.locating import locate_source
from distq.tracing.model import TracedModel
from tests import tiny

MOST_KL = 0.02
# Unquantized, a reading is right if it leaves this little, as a near tie in a router may.
_MOST_UNQUANTIZED_KL = 1e-3


@dataclasses.dataclass
class Verdict:
    """kl: at 8 bits. planted: with a misreading planted. refused, wrong: by case, the reason."""

    kl: float | None = None
    planted: float | None = None
    agreed: list[str] = dataclasses.field(default_factory=list)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)


def judge(made: Path, work: Path) -> Verdict:
    verdict, expected = Verdict(), np.load(made / "expected.npz")
    configs = {"saved": None, "fused": None} | json.loads((made / "configs.json").read_text())
    for case, config in configs.items():
        source = shutil.copytree(made / ("fused" if case == "fused" else "saved"), work / case)
        if config is not None:
            (source / "config.json").write_text(json.dumps(config))
        wanted = expected["saved" if case == "fused" else case]
        settings = QuantizeSettings(model=str(source), text_only=True)
        try:
            folder = locate_source(settings)
            said = misreadings.check(made.name, folder.config, allowed=False)
            assert as_transformers_reads(folder.config), "transformers refuses the new config"
            TracedModel(folder, False, Cluster())
            model = load_whole(folder, False)
            kl = stock.mean_kl(wanted, stock.predict(model, expected["tokens"]))
            if not kl < (MOST_KL if said else _MOST_UNQUANTIZED_KL):
                verdict.wrong[case] = f"KL {kl:.2g} before rounding"
                continue
            if case == "saved":
                _quantize(settings, work, expected["tokens"], wanted, verdict)
            verdict.agreed.append(case)
        except DistqError as error:
            verdict.refused[case] = first_line(error).replace(str(source), made.name)
        except Exception as error:
            verdict.wrong[case] = f"{type(error).__name__}: {first_line(error)}"
    return verdict


def _quantize(
    settings: QuantizeSettings, work: Path, tokens: np.ndarray, wanted: np.ndarray, verdict: Verdict
) -> None:
    tiny.save_tokenizer(Path(settings.model), chat=True)
    (text := work / "text.txt").write_text(tiny.prose(100, 0))
    job = {"preset": "nearest", "bits": 8, "group_size": 32, "data": str(text), "num_samples": 1}
    settings = dataclasses.replace(settings, mlx_path=str(work / "out"), sequence_length=8, **job)
    with fast_kernels():
        quantize(settings, Cluster(), ignore)
    model, _ = stock.load(work / "out")
    verdict.kl = stock.mean_kl(wanted, stock.predict(model, tokens))

    # As if each block's largest layer had its halves, or its experts, in another order.
    for block in model.layers:
        packed = {n: a for n, a in tree_flatten(block.parameters()) if a.dtype == mx.uint32}
        name = max(packed, key=lambda name: packed[name].size)
        swapped = mx.roll(packed[name], len(packed[name]) // 2, axis=0)
        block.load_weights([(name, swapped)], strict=False)
    verdict.planted = stock.mean_kl(wanted, stock.predict(model, tokens))
    if not verdict.kl < MOST_KL < verdict.planted:
        verdict.wrong["8 bits"] = f"KL {verdict.kl:.2g}, and {verdict.planted:.2g} when misread"
