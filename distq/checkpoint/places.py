"""The names of what a job keeps beside its output. Inside it, loaders would read them."""

import os
from pathlib import Path

DRAFT_ENDING = "-MTP"  # of a draft head's folder, and of its repository
OLD_DRAFT_FILE = "mtp.safetensors"  # where version 3 of distq.json had the draft head
# What would mislead a loader if it outlived its model. Any other file is the user's.
OF_A_MODEL = (
    *("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", "config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json", "distq.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    *("generation_config.json", "*processor_config.json", OLD_DRAFT_FILE, "sizes.svg"),
)


def work_folder(output: Path) -> Path:
    """The journal's folder: beside the output, or inside it if that is a mount point."""
    beside = output.parent / f".{output.name}.distq-work"
    return output / ".distq-work" if os.path.ismount(output) and not beside.exists() else beside


def training_folder(output: Path) -> Path:
    """The journal of `improve`."""
    work = work_folder(output)
    return work.with_name(work.name.removesuffix("work") + "training")


def log_file(output: Path) -> Path:
    return output.parent / f"{output.name}.distq.jsonl"


def transcript_file(output: Path) -> Path:
    return output.parent / f"{output.name}.distq.txt"


def draft_folder(output: Path) -> Path:
    return output.parent / f"{output.name}{DRAFT_ENDING}"
