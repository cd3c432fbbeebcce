"""Route a module's methods through ours. It stays in place, as `.layers` may be a copy."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import mlx.nn as nn


def intercept(module: nn.Module, method: str, handler: Callable[..., Any], key: object) -> None:
    original = getattr(module, method)

    def intercepted(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return handler(key, original, *args, **kwargs)

    _extend(module, {method: intercepted})


def watch_weight(module: nn.Module, on_read: Callable[[], None]) -> None:
    def weight(self: nn.Module) -> Any:
        on_read()
        return self["weight"]

    _extend(module, {"weight": property(weight)})


def slot(model: nn.Module, name: str) -> tuple[Any, str | int]:
    """The container and key that hold a parameter."""
    owner: Any = model
    *parents, last = name.split(".")
    for step in parents:
        owner = owner[int(step) if isinstance(owner, list) else step]
    return owner, int(last) if isinstance(owner, list) else last


@functools.cache
def chooses_kernels(kind: type) -> bool:
    """Whether a module's Metal kernel, which has no gradient, gives way in training mode."""
    try:
        return "use_kernel=not self.training" in inspect.getsource(kind.__call__)
    except (OSError, TypeError):
        return False


def _extend(module: nn.Module, members: dict[str, Any]) -> None:
    module.__class__ = type(type(module).__name__, (type(module),), members)
