"""Merge a LoRA or DoRA adapter, as mlx-lm or PEFT saves it, into lazy weights.

W becomes W + scale · B A. DoRA then gives each row of that a learnt length.
"""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import mlx.core as mx
import mlx.nn as nn

from distq.errors import DistqError
from distq.methods.weights import Weights, to_float32
from distq.sources.counterparts import Names, merged_experts
from distq.sources.headers import load_unnamed, read_header

_MLX_FILE, PEFT_FILE = "adapters.safetensors", "adapter_model.safetensors"
_PEFT_NAME = re.compile(r"(.+)\.lora_((?:A|B|embedding_A|embedding_B|magnitude_vector)(?:\.\w+)?)")
_LORA_PARTS = {"A", "B", "B.bias", "embedding_A", "embedding_B", "magnitude_vector"}
_LORA_PARTS |= {"trainable_tokens_delta"}
_TABLE = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|wte|embeddings|word_embeddings|tok_embeddings)\..+"
)
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\..+")
_IN_THE_TABLE = re.compile(r"\.base_layer\.|\.trainable_tokens_delta$")
# Other starts of training, such as PiSSA, subtract from the base model's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# With any of these, PEFT computes something else than W + scale · B A.
_VARIANTS = (
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("use_qalora", "use_bdlora"),
)


@dataclass(frozen=True)
class Adapter:
    """file: its weights. digest: of these and of its config. copy: to read in place of `file`.

    head: whether the base model's head is its own, or is the embeddings and stays or ceases to be.
    """

    file: Path
    config: dict[str, Any]
    digest: str
    copy: IO[bytes] | None = None
    head: Literal["own", "tied", "untied"] = "own"

    def unties_head(self) -> bool:
        """PEFT changes a tied table as embeddings and as head apart. mlx-lm changes both alike."""
        if self.file.name != PEFT_FILE:
            return False
        # These two reach the table that both share.
        arrays = {n: a for n, a in self._arrays().items() if not _IN_THE_TABLE.search(n)}
        table, head = (
            [arrays[name] for name in sorted(arrays) if role.fullmatch(name)]
            for role in (_TABLE, _HEAD)
        )
        if len(table) == 2:  # the head's factors are the table's, transposed and swapped
            table = [table[1].T, table[0].T]
        with mx.stream(mx.cpu):
            return len(table) != len(head) or not all(map(mx.array_equal, table, head))

    def before_sanitize(self, weights: Weights, transposed: bool) -> Weights:
        """Merge a PEFT adapter, which fits the tensors as the source's files name them.

        transposed: the release stores the blocks' layers as (inputs, outputs).
        """
        if self.file.name != PEFT_FILE:
            return weights
        merged, arrays = dict(weights), self._arrays()
        if self.head != "own":
            merged, arrays = self._of_a_tied_table(merged, arrays)
        layers: dict[str, Weights] = {}
        for name, array in arrays.items():
            found = _PEFT_NAME.fullmatch(name)
            path, part = (found[1], found[2]) if found else name.rpartition(".")[::2]
            layers.setdefault(path, {})[part.removesuffix(".weight")] = array
        names = Names(merged)
        on_experts = {p: own for p, own in layers.items() if "A" in own and names.is_on_experts(p)}
        # A layer's own saved weight, under base_layer, comes before what is added to it.
        for path in sorted(layers.keys() - on_experts, key=lambda p: (-len(p), p)):
            self._merge_layer(merged, names, path, layers[path], transposed)
        if any(parts.keys() != {"A", "B"} for parts in on_experts.values()):
            raise self._misfit("it changes experts by more than a plain LoRA")
        factors = {path: (parts["A"], parts["B"]) for path, parts in on_experts.items()}
        try:
            return merged | merged_experts(merged, factors, self._peft_scale)
        except LookupError as error:
            raise self._misfit(str(error.args[0])) from error

    def vocabulary_size(self) -> int | None:
        """The rows of a table or a head that the adapter holds whole, as after tokens are added."""
        whole = (a for n, a in self._arrays().items() if _is_table(n) and "lora_" not in n)
        return next((len(a) for a in whole if self.file.name == PEFT_FILE), None)

    def _merge_layer(
        self, merged: Weights, names: Names, path: str, parts: Weights, transposed: bool
    ) -> None:
        """parts: LoRA's, or those of a module that was trained whole."""
        for leaf in parts.keys() - _LORA_PARTS:
            name = names.of(f"{path}.{leaf}", parts[leaf].shape)
            self._replace(merged, name, parts[leaf])
        if (rows := parts.get("trainable_tokens_delta")) is not None:
            name = names.of(f"{path}.weight")
            merged[name] = self._with_tokens(self._get(merged, name, path), rows, path)
        if not parts.keys() & {"A", "B", "embedding_A", "embedding_B", "magnitude_vector"}:
            return
        is_table = "embedding_A" in parts
        a, b = (self._get(parts, "embedding_" * is_table + side, path) for side in "AB")
        scale, flipped = (
            self._peft_scale(path, len(a)),
            is_table or (transposed and "lm_head" not in path),
        )
        delta = scale * self._product(b, a, path)
        name = names.of(f"{path}.weight", (delta.T if flipped else delta).shape)
        weight = self._get(merged, name, path)
        lengths = parts.get("magnitude_vector")
        weight = self._sum(weight.T if flipped else weight, delta, lengths, path)
        merged[name] = weight.T if flipped else weight
        if "B.bias" in parts:
            bias = self._get(merged, name := name.removesuffix("weight") + "bias", f"{path}'s bias")
            merged[name] = self._sum(bias, scale * parts["B.bias"], None, path)

    def _with_tokens(self, table: mx.array, rows: mx.array, path: str) -> mx.array:
        """A table with the rows of the tokens that were trained."""
        tokens = self.config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            module = path.removesuffix(".token_adapter")
            tokens = next((ids for key, ids in tokens.items() if module.endswith(key)), [])
        if len(tokens) != len(rows) or max(tokens) >= len(table):
            raise self._misfit(f"the trained tokens of {path} are not in the model's table")
        table = mx.array(table)
        table[mx.array(tokens)] = rows.astype(table.dtype)
        return table

    def after_sanitize(self, weights: Weights, model: nn.Module) -> Weights:
        """Merge an adapter of mlx-lm's, which fits the layers as mlx-lm names them."""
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

    def _of_a_tied_table(self, weights: Weights, arrays: Weights) -> tuple[Weights, Weights]:
        """The base's weights, with a head only if it is untied, and the arrays that fit them."""
        tables = [name for name in weights if _TABLE.fullmatch(name) and name.endswith(".weight")]
        if not tables:
            return weights, arrays
        table = min(tables, key=len)
        # PEFT loads its saved copy of an adapted layer into the table that both share.
        for name in [n for n in arrays if _TABLE.fullmatch(n) or _HEAD.fullmatch(n)]:
            if name.endswith(".base_layer.weight"):
                self._replace(weights, table, arrays.pop(name))
        for name in [n for n in arrays if n.endswith(".trainable_tokens_delta")]:
            weights[table] = self._with_tokens(
                weights[table], arrays.pop(name), name.rpartition(".")[0]
            )
        weights = {name: a for name, a in weights.items() if not _HEAD.fullmatch(name)} | {
            name: a for name, a in weights.items() if name.endswith("lm_head.bias")
        }
        if self.head == "tied":
            return weights, {name: a for name, a in arrays.items() if not _HEAD.fullmatch(name)}
        head = "language_model." * table.startswith("language_model.") + "lm_head.weight"
        return weights | {head: weights[table]}, arrays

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
        is_resized = (
            _TABLE.fullmatch(name) or _HEAD.fullmatch(name)
        ) and self.file.name == PEFT_FILE
        if old.shape[bool(is_resized) :] != array.shape[bool(is_resized) :]:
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
    file = next((folder / n for n in (_MLX_FILE, PEFT_FILE) if (folder / n).is_file()), None)
    if file is None:
        raise DistqError(
            f"{path} is no folder with {_MLX_FILE} or {PEFT_FILE}. Give --adapter-path the "
            "folder that mlx-lm or PEFT saved; pickles such as adapter_model.bin are never loaded."
        )
    if not read_header(file).tensors:
        raise DistqError(f"{file} holds no weights. Save the adapter again.")
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if file.name == PEFT_FILE:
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
        or config.get("init_lora_weights") not in _PLAIN_STARTS
        or any(config.get(key) for key in _VARIANTS)
    ):
        raise DistqError(
            f"{path} is not a plain LoRA or DoRA adapter. "
            "Merge it with PEFT's merge_and_unload, and give the result as the model."
        )
    math.isfinite(config["lora_alpha"])


def _is_table(name: str) -> bool:
    return bool(_TABLE.fullmatch(name) or _HEAD.fullmatch(name)) and name.endswith(".weight")
