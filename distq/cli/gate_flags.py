"""The flags that judge a checkpoint, which `quantize` and `verify` share."""

from distq.cli.flags import Flags
from distq.settings.gates import ANSWER_TOKENS, ANSWER_TOKENS_ON_A_PAGE


def add_gate_flags(group: Flags) -> None:
    group.value("max_kl", float, "X", "exit with status 3 if mean KL is above X")
    group.value("max_perplexity_ratio", float, "X", "the same, for perplexity over the source's")
    group.value("report", str, "FILE.html", "write the results as one self-contained page")
    group.values("prompt", "TEXT", "what the greedy generation answers; repeatable")
    lengths = f"{ANSWER_TOKENS}, or {ANSWER_TOKENS_ON_A_PAGE} with --report or --prompt"
    group.value("max_tokens", int, "N", f"tokens an answer; 0 skips it (default: {lengths})")
