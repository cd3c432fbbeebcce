"""Merge a LoRA or DoRA adapter, as mlx-lm or PEFT saves it, into lazy weights.

W becomes W + scale · B A. DoRA then gives each row of that a learnt length.
"""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import mlx.nn as nn

from distq.errors import DistqError
from distq.methods.weights import Weights, to_float32
from distq.sources.headers import load_unnamed, read_header

_MLX_FILE, _PEFT_FILE = "adapters.safetensors", "adapter_model.safetensors"
_PEFT_NAME = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
# PEFT names a layer as transformers holds it, which differs from its files by these wrappers.
_WRAPPERS = {"base_model", "base_layer", "model", "transformer", "language_model"}
# These starts of training subtract from the base model's weights.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class Adapter:
    """file: its weights. digest: of these and of its config. copy: to read in place of `file`."""

    file: Path
    config: dict[str, Any]
    digest: str
    copy: IO[bytes] | None = None

    def before_sanitize(self, weights: Weights) -> Weights:
        """PEFT's adapters fit a release's own tensors."""
        if self.file.name != _PEFT_FILE:
            return weights
        merged, names = dict(weights), {_bare(name): name for name in weights}
        layers: dict[str, Weights] = {}
        for name, array in self._arrays().items():
            if found := _PEFT_NAME.fullmatch(name):
                layers.setdefault(found[1], {})[found[2]] = array
            else:  # a module that was trained whole
                self._replace(merged, names.get(_bare(name), name), array)
        for path, parts in layers.items():
            name = names.get(_bare(f"{path}.weight"), f"{path}.weight")
            table = "embedding_A" in parts
            a, b = (self._get(parts, "embedding_" * table + side, path) for side in "AB")
            weight = self._get(merged, name, path)
            delta = self._peft_scale(path, len(a)) * self._product(b, a, path)
            flipped = table or (self.config.get("fan_in_fan_out") and "lm_head" not in path)
            weight = self._sum(
                weight.T if flipped else weight, delta, parts.get("magnitude_vector"), path
            )
            merged[name] = weight.T if flipped else weight
        return merged

    def after_sanitize(self, weights: Weights, model: nn.Module) -> Weights:
        """mlx-lm's adapters fit its own layers."""
        if self.file.name != _MLX_FILE:
            return weights
        merged, arrays, modules = dict(weights), self._arrays(), dict(model.named_modules())
        adapted = {name.rpartition(".")[0] for name in arrays if ".lora_" in name}
        for path in sorted(adapted):
            a, b = (self._get(arrays, f"{path}.lora_{side}", path) for side in "ab")
            weight = self._get(merged, f"{path}.weight", path)
            delta = self._product(*((b, a) if a.ndim == 3 else (a, b)), path)
            if a.ndim == 2 and not isinstance(modules.get(path), nn.Embedding):
                delta = delta.T
            delta = self.config["lora_parameters"]["scale"] * delta
            merged[f"{path}.weight"] = self._sum(weight, delta, arrays.get(f"{path}.m"), path)
        for name, array in arrays.items():
            path, _, leaf = name.rpartition(".")
            if path not in adapted or leaf not in ("lora_a", "lora_b", "m"):
                self._replace(merged, name, array)
        return merged

    def _arrays(self) -> Weights:
        if self.copy:
            return load_unnamed(self.copy)[0]
        return mx.load(str(self.file))  # type: ignore[return-value]

    def _peft_scale(self, path: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        module = path.removeprefix("base_model.model.")
        matches = (v for k, v in patterns.items() if re.fullmatch(rf"(.*\.)?({k})", module))
        alpha: float = next(matches, self.config["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _product(self, left: mx.array, right: mx.array, path: str) -> mx.array:
        if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
            raise self._misfit(f"the two halves of {path} differ in rank")
        return to_float32(left) @ to_float32(right)

    def _sum(
        self, weight: mx.array, delta: mx.array, lengths: mx.array | None, path: str
    ) -> mx.array:
        if weight.shape != delta.shape or not mx.issubdtype(weight.dtype, mx.floating):
            raise self._misfit(f"{path} is {delta.shape} in it, and {weight.shape} in the model")
        total = to_float32(weight) + delta
        if lengths is not None:
            total *= lengths.reshape(-1, 1) * mx.rsqrt(mx.sum(total * total, -1, keepdims=True))
        return total.astype(weight.dtype)

    def _replace(self, weights: Weights, name: str, array: mx.array) -> None:
        old = self._get(weights, name, name)
        if old.shape != array.shape:
            raise self._misfit(f"{name} is {array.shape} in it, and {old.shape} in the model")
        weights[name] = array.astype(old.dtype)

    def _get(self, arrays: Weights, name: str, path: str) -> mx.array:
        if name not in arrays:
            raise self._misfit(f"{path} has no counterpart")
        return arrays[name]

    def _misfit(self, cause: str) -> DistqError:
        return DistqError(
            f"The adapter {self.file.parent} does not fit the model: {cause}. Give the model that "
            "it was trained on, or merge it with the tool that trained it."
        )


def read_adapter(path: str) -> Adapter:
    folder = Path(path).expanduser().resolve()
    file = next((folder / n for n in (_MLX_FILE, _PEFT_FILE) if (folder / n).is_file()), None)
    if file is None:
        raise DistqError(
            f"{path} is no folder with {_MLX_FILE} or {_PEFT_FILE}. Give --adapter-path the "
            "folder that mlx-lm or PEFT saved; pickles such as adapter_model.bin are never loaded."
        )
    if not read_header(file).tensors:
        raise DistqError(f"{file} holds no weights. Save the adapter again.")
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if file.name == _PEFT_FILE:
            _check_peft(config, path)
        elif config.get("fine_tune_type") != "full":
            math.isfinite(config["lora_parameters"]["scale"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DistqError(
            f"{path} has no adapter_config.json that gives the adapter's scale ({error!r}). "
            "Restore the one that was saved with it."
        ) from error
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256")
    digest.update(json.dumps(config, sort_keys=True).encode())
    return Adapter(file, config, f"sha256 {digest.hexdigest()[:16]}")


def _check_peft(config: dict[str, Any], path: str) -> None:
    if (
        config.get("peft_type", "LORA") != "LORA"
        or str(config.get("init_lora_weights")).startswith(_CHANGES_BASE)
        or any(config.get(key) for key in ("layer_replication", "alora_invocation_tokens"))
    ):
        raise DistqError(
            f"{path} is not a plain LoRA or DoRA adapter. "
            "Merge it with PEFT's merge_and_unload, and give the result as the model."
        )
    math.isfinite(config["lora_alpha"])


def _bare(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _WRAPPERS)
