"""What an mlx-lm model says about how its own weights should be stored."""

import mlx.nn as nn


class Advice:
    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._quantizes = getattr(model, "quant_predicate", None)
        self._casts = getattr(model, "cast_predicate", None)

    def bits(self, path: str) -> int | None:
        """The bits for a layer: 0 for unquantized, or None if the model has no wish."""
        wish = self._quantizes(path, self._modules[path]) if self._quantizes else True
        if isinstance(wish, dict):
            return wish.get("bits")
        return None if wish else 0

    def is_precise(self, name: str) -> bool:
        """Whether 16 bits would spoil a parameter, such as a router's bias or a decay rate."""
        return self._casts is not None and not self._casts(name)
