"""Lead mlx-lm's models into their Metal branches on any machine.

Kernels give zeros and have no gradient, so this shows a missing gradient but no values. Call
`emulate` before the models are imported, since they make their kernels then.
"""

import sys
from typing import Any

import mlx.core as mx

launches: list[str] = []


def emulate() -> None:
    default_device, is_available = mx.default_device, mx.metal.is_available
    mx.default_device = lambda: mx.Device(mx.gpu) if _a_model_asks() else default_device()
    mx.metal.is_available = lambda: _a_model_asks() or is_available()
    mx.fast.metal_kernel = _kernel


def _a_model_asks() -> bool:
    return sys._getframe(2).f_globals["__name__"].startswith(("mlx_lm.models.", "mlx_lm.kernels."))


def _kernel(name: str, *_: Any, **__: Any) -> Any:
    def launch(*, inputs: list[Any], output_shapes: Any, output_dtypes: Any, **_: Any) -> Any:
        launches.append(name)

        @mx.custom_function
        def kernel(*arrays: mx.array) -> list[mx.array]:
            return [mx.zeros(*kind) for kind in zip(output_shapes, output_dtypes, strict=True)]

        @kernel.vjp
        def _(*_: Any) -> None:
            raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")

        return kernel(*(given for given in inputs if isinstance(given, mx.array)))

    return launch
