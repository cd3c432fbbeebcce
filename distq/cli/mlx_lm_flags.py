"""The flags of mlx_lm.convert, mlx_lm.awq and mlx_lm.dwq that are no mere aliases of ours."""

import argparse

from distq.errors import UsageError

# By flag: whether it takes a value, and why it changes nothing.
_MEANINGLESS = {
    "--n-grid": (True, "AWQ's scales are searched from coarse to fine"),
    "--learning-rate": (True, "rates follow the number of steps"),
    "--grad-checkpoint": (False, "gradients always go one block at a time"),
    "--target-dir": (True, "no targets are stored; --work-dir holds what memory cannot"),
    "--pipeline": (False, "the plan chooses how ranks share the work; see --parallel"),
    "--quantized-model": (True, "distq makes its own, from the source, at --bits"),
}
_IMPOSSIBLE = {
    ("--dequantize", "-d"): "distq only quantizes. Use mlx_lm.convert for that.",
    ("--targets-only",): "distq stores no targets. Drop the flag, and the job runs in one go.",
}
# About the bits a weight of each recipe: a seventh of the weights get the higher bits.
_MIXED = {"mixed_2_6": 3.3, "mixed_3_4": 3.7, "mixed_3_6": 4.1, "mixed_4_6": 4.9}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("from mlx-lm")
    group.add_argument("-q", "--quantize", action="store_true", help="always so")
    about = "stands for a --target-bits of about that recipe's size"
    group.add_argument("--quant-predicate", choices=_MIXED, metavar="RECIPE", help=about)
    for name, (takes_value, _) in _MEANINGLESS.items():
        group.add_argument(
            name, action="store" if takes_value else "store_true", help=argparse.SUPPRESS
        )
    for names in _IMPOSSIBLE:
        group.add_argument(*names, action="store_true", help=argparse.SUPPRESS)


def translate(options: argparse.Namespace) -> None:
    """`options.notices` gains what the user should know."""

    def given(name: str) -> bool:
        return getattr(options, name[2:].replace("-", "_")) not in (None, False)

    for (name, *_), why in _IMPOSSIBLE.items():
        if given(name):
            raise UsageError(f"{name} has no meaning here: {why}")
    notices = [
        f"{name} has no meaning here: {why}."
        for name, (_, why) in _MEANINGLESS.items()
        if given(name)
    ]
    if (recipe := options.quant_predicate) is not None:
        if options.target_bits is not None:
            raise UsageError(
                "--quant-predicate and --target-bits both set the size. Give only one."
            )
        options.target_bits = _MIXED[recipe]
        notices.append(
            f"{recipe} is taken as --target-bits {_MIXED[recipe]}, and distq chooses the layers."
        )
    options.notices = [*getattr(options, "notices", ()), *notices]
