"""The flags of a quantization job, which `launch` shares. `verify` shares some groups."""

import argparse

from distq.cli.flags import Flags
from distq.settings import PRESETS, QuantizeSettings
from distq.settings.gates import ANSWER_TOKENS, ANSWER_TOKENS_ON_A_PAGE


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    job = Flags(parser, QuantizeSettings, "job")
    job.value("model", str, "MODEL", "a hub id or a folder", "-m")
    job.value("mlx_path", str, "OUT", "the folder to write")
    job.value("preset", str, "NAME", ", ".join(PRESETS))
    job.value("revision", str, "REV", "the hub model's branch, tag or commit")
    job.value("adapter_path", str, "PATH", "a LoRA adapter to merge first")
    job.switch("text_only", "leave a vision tower out")
    job.switch(
        "allow_misreading", "go on although mlx-lm runs the source otherwise than transformers"
    )
    job.switch("overwrite", "replace a model in OUT, once the new one is complete")
    job.switch("restart", "discard the unfinished work of an earlier run")
    job.switch("dry_run", "print the plan and stop, without fetching weights")
    job.trust_remote_code()

    stored = Flags(parser, QuantizeSettings, "precision")
    stored.value("bits", int, "N", "2, 3, 4, 5, 6 or 8")
    stored.value("group_size", int, "N", "weights that share a scale: 32, 64 or 128")
    stored.value(
        "embed_bits", int, "N", "for embeddings (default: --bits + 1, from 4 to 6; 8 at 8)"
    )
    stored.value("embed_group_size", int, "N", "for embeddings (default: --group-size)")
    stored.value("head_bits", int, "N", "for the output head (default: as embeddings)")
    stored.value("head_group_size", int, "N", "for the output head (default: as embeddings)")
    stored.values("layer_bits", "PATTERN=N", "bits for layers that match a glob; repeatable")
    stored.value(
        "target_bits", float, "X", "choose each layer's precision to store X bits a weight"
    )
    stored.value("target_size", str, "SIZE", "the same, for a size such as 14GB")
    stored.value("dtype", str, "TYPE", "bfloat16, float16 or float32 (default: the source's)")

    data = Flags(parser, QuantizeSettings, "calibration")
    add_data_flags(data)
    data.value("num_samples", int, "N", "windows to calibrate on; an eighth more is held out")
    data.value("sequence_length", int, "N", "tokens a window (default: 2048 with TesseraQ, or 512)")
    data.value("batch_size", int, "N", "windows a gradient step, over all ranks")
    data.value("seed", int, "N", "decides windows and batches")

    stages = Flags(parser, QuantizeSettings, "stages (default: as the preset has them)")
    stages.toggle("awq", "scale input channels by their importance")
    stages.toggle("range_search", "shrink each group's range where that lowers the error")
    stages.toggle("compensation", "let later columns absorb each rounding error")
    stages.toggle("correction", "aim past the error of earlier layers")
    stages.toggle("sensitivity", "weigh errors by their effect on the model's output")
    stages.value("anneal_steps", int, "N", "annealing steps a layer; 0 turns it off")
    stages.value("tesseraq_steps", int, "N", "TesseraQ steps a block; 0 turns it off")
    stages.value("distill_steps", int, "N", "end-to-end distillation steps; 0 turns it off")

    machines = Flags(parser, QuantizeSettings, "machines")
    add_memory_flag(machines)
    machines.value("work_dir", str, "DIR", "for what memory cannot hold (default: TMPDIR)")
    machines.value(
        "parallel", str, "MODE", "ranks share windows (data), or runs of blocks; or auto"
    )
    machines.value("backend", str, "NAME", "MLX's transport: mpi, ring or jaccl")
    machines.value("shares", str, "N,N", "each rank's share of the work (default: by its speed)")

    add_gate_flags(Flags(parser, QuantizeSettings, "checks"))


def add_data_flags(group: Flags) -> None:
    group.values(
        "data",
        "SOURCE",
        "wikitext, self, a hub dataset, a file, a folder or a quoted glob; repeat it to mix; "
        "options follow commas, as in allenai/c4,config=de,split=train,weight=2 "
        "(default: wikitext, or self)",
    )
    group.value(
        "text_field",
        str,
        "NAME",
        "the field of records to read (default: messages, conversations, prompt and completion, "
        "or text)",
    )


def add_gate_flags(group: Flags) -> None:
    group.value("max_kl", float, "X", "exit with status 3 if mean KL is above X")
    group.value("max_perplexity_ratio", float, "X", "the same, for perplexity over the source's")
    group.value("report", str, "FILE.html", "write the results as one self-contained page")
    group.values("prompt", "TEXT", "what the greedy generation answers; repeatable")
    lengths = f"{ANSWER_TOKENS}, or {ANSWER_TOKENS_ON_A_PAGE} with --report or --prompt"
    group.value("max_tokens", int, "N", f"tokens an answer; 0 skips it (default: {lengths})")


def add_memory_flag(group: Flags) -> None:
    about = "a rank's limit, or one for each, as in 96GB,auto (default: its share of what is free)"
    group.value("max_memory", str, "SIZE", about)
