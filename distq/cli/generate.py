"""Stream a model's answer to a prompt."""

import argparse
import os
import re
import sys
from typing import TYPE_CHECKING

from distq.cli.flags import Flags, add_json, fill
from distq.cli.remarks import remark
from distq.errors import UsageError
from distq.settings import GenerateSettings
from distq.settings.generate import MOST_LOGPROBS, fresh_seed

if TYPE_CHECKING:
    from distq.cli.display import Display
    from distq.cluster import Cluster


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(read_settings=_read_settings)
    model = Flags(parser, GenerateSettings, "model")
    model.values("model", "MODEL", "a folder or a hub id (default: the prompt cache's)", "-m")
    model.value("adapter_path", str, "PATH", "an adapter from mlx_lm.lora")
    model.value("draft_model", str, "MODEL", "a small model with the same vocabulary")
    model.value("num_draft_tokens", int, "N", "tokens to draft at a time")
    model.trust_remote_code()

    prompt = Flags(parser, GenerateSettings, "prompt")
    prompt.value("prompt", str, "TEXT", r"- reads standard input; \n and \t are unescaped", "-p")
    prompt.value("system_prompt", str, "TEXT", "for models with a chat template")
    prompt.value("prefill_response", str, "TEXT", "the start of the answer")
    prompt.switch("ignore_chat_template", "continue the prompt as plain text")
    prompt.switch("use_default_chat_template", "use ChatML if the model has no template")
    prompt.value("chat_template_config", str, "JSON", "variables for the chat template")
    prompt.several("image", "FILE", "images for a vision model (the vision extra)")
    prompt.value("max_image_size", int, "PIXELS", "shrink images whose longer side is more")

    sampling = Flags(parser, GenerateSettings, "sampling")
    sampling.value("temp", float, "T", "sampling temperature; 0 is greedy")
    sampling.value("top_p", float, "P", "keep the likeliest tokens that make up this probability")
    sampling.value("top_k", int, "N", "keep this many tokens; 0 keeps all")
    sampling.value("min_p", float, "P", "keep tokens with this share of the best's probability")
    sampling.value("min_tokens_to_keep", int, "N", "the fewest that --min-p keeps")
    sampling.value("repetition_penalty", float, "X", "above 1, discourages recent tokens")
    sampling.value("repetition_context_size", int, "N", "how many tokens count as recent")
    sampling.value("seed", _seed, "N", "for sampling; random draws a fresh one, and reports it")
    sampling.value("json_schema", str, "SCHEMA", "JSON or a file, to obey (the schema extra)")

    stopping = Flags(parser, GenerateSettings, "stopping")
    stopping.value("max_tokens", int, "N", "the most tokens to generate; -1 fills the context")
    stopping.several("stop", "TEXT", r"end before any of these; \n and \t are unescaped")
    stopping.several("extra_eos_token", "TOKEN", "more tokens or ids that end the answer")

    cache = Flags(parser, GenerateSettings, "KV cache")
    cache.value("prompt_cache_file", str, "FILE", "a saved prompt, which --prompt continues")
    cache.value("save_prompt_cache", str, "FILE", "save the prompt, for distq or mlx-lm")
    cache.value("max_kv_size", int, "N", "keep only the first 4 and the latest tokens")
    cache.value("kv_bits", int, "N", "quantize the cache to 2, 3, 4, 5, 6 or 8 bits")
    cache.value("kv_group_size", int, "N", "32, 64 or 128")
    cache.value("quantized_kv_start", int, "N", "quantize once the cache holds this many tokens")
    cache.value("prefill_step_size", int, "N", "prompt tokens to take in at a time")

    output = Flags(parser, GenerateSettings, "output")
    output.value("compare", str, "SOURCE", "show this model's answer too, and where the two part")
    output.value("top_logprobs", int, "N", f"list each token's rivals, up to {MOST_LOGPROBS}")
    output.value("verbose", _truth, "T|F", "report speeds and memory on standard error")
    add_json(parser)


def _read_settings(options: argparse.Namespace) -> GenerateSettings:
    options.model = _one_model(options.model or [], bool(options.prompt_cache_file))
    if options.prompt == "-":
        try:
            options.prompt = sys.stdin.read().removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise UsageError(
                f"Standard input is not {error.encoding} text. Convert it first."
            ) from error
    elif options.prompt is not None:
        options.prompt = _unescaped(options.prompt)
    options.stop = list(map(_unescaped, options.stop or []))
    return fill(GenerateSettings, options)


def run(settings: GenerateSettings, cluster: "Cluster", display: "Display") -> int:
    if cluster.size > 1:
        raise UsageError("distq generate runs on one machine. Start it without mpirun.")
    from distq.cli.answers import show

    show(settings, display)
    return 0


def _one_model(given: list[str], has_cache: bool) -> str | None:
    """In mlx-lm, -m is --max-tokens."""
    for name in given if given[1:] or has_cache else ():
        if re.fullmatch(r"-?\d+", name) and not os.path.isdir(name):
            raise UsageError(
                f"-m is the model here, and {name} is none. Write --max-tokens {name}."
            )
    if len(set(given)) > 1:
        remark(f"Note: --model is given more than once. The last one holds: {given[-1]}")
    return given[-1] if given else None


def _seed(text: str) -> int:
    try:
        return fresh_seed() if text.lower() in ("random", "none") else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give a whole number, or random") from None


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _truth(text: str) -> bool:
    if text.lower() not in ("t", "true", "f", "false"):
        raise argparse.ArgumentTypeError("give True or False")
    return text.lower().startswith("t")
