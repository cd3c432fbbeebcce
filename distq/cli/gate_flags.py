"""The flags that judge a checkpoint, which `quantize` and `verify` share."""

from distq.cli.flags import Flags


def add_gate_flags(group: Flags) -> None:
    pass
