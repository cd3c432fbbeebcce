"""Fail on a CPU for what would only fail on Metal."""

import io

import mlx.core as mx

FACTORISATIONS = [
    name for name in dir(mx.linalg) if not name.startswith("_") and name not in ("norm", "cross")
]
COLLECTIVES = ["all_sum", "all_max", "all_min", "all_gather", "send", "sum_scatter"]
_NOT_OPERATIONS = ("__init__", "__new__", "eval")


class BrokenRule(AssertionError):
    pass


def is_evaluated(array):
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" not in graph.getvalue()


def enforce(replace=setattr):
    """Returns the list to which each checked call is added."""
    calls = []

    def checked(owner, name):
        original = getattr(owner, name)

        def call(array, *args, **kwargs):
            if kwargs.get("stream") is not mx.cpu:
                raise BrokenRule(f"{name} does not name the CPU stream")
            if not is_evaluated(array):
                raise BrokenRule(f"{name} was issued on unevaluated input")
            calls.append(name)
            return original(array, *args, **kwargs)

        replace(owner, name, call)

    for name in FACTORISATIONS:
        checked(mx.linalg, name)
    for name in COLLECTIVES:
        checked(mx.distributed, name)

    for owner in (mx, mx.fast, mx.random, mx.array):
        for name, member in list(vars(owner).items()):
            if type(member).__name__ in ("nb_func", "nb_method") and name not in _NOT_OPERATIONS:
                replace(owner, name, _refusing_float64(name, member))
    return calls


def _refusing_float64(name, operation):
    """Every operation is watched, since a float64 step may end in a float32 result."""

    def call(*args, **kwargs):
        result = operation(*args, **kwargs)
        if kwargs.get("stream") is not mx.cpu:
            for array in result if isinstance(result, list | tuple) else [result]:
                if isinstance(array, mx.array) and array.dtype == mx.float64:
                    raise BrokenRule(f"{name} computes float64 off the CPU stream")
        return result

    return call
