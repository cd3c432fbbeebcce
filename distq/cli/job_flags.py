"""The flags of a quantization job, which `launch` shares. `verify` shares some groups."""

import argparse

from distq.cli import mlx_lm_flags
from distq.cli.flags import SIZE_FLAGS, Flags, Several, fill
from distq.errors import UsageError
from distq.settings import PRESETS, QuantizeSettings, flag
from distq.settings.gates import ANSWER_TOKENS, ANSWER_TOKENS_ON_A_PAGE, BEHAVIOUR_GATES
from distq.settings.quantize import FLOAT_MODES
from distq.settings.sizes import as_sizes

_SOURCES = (
    "wikitext, self, a hub dataset, a file, a folder or a quoted glob; repeat it to mix; options "
    "follow commas, as in allenai/c4,config=de,split=train,weight=2 (default: {}; without a "
    "network, self)"
)


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    usual = Flags(parser, QuantizeSettings, "what most jobs need")
    usual.value("model", str, "MODEL", "a hub id or a folder", "-m", "--hf-path")
    usual.value("mlx_path", str, "OUT", "the folder to write, or to hold several sizes")
    usual.sizes("bits", int, "N", "2, 3, 4, 5, 6 or 8; a list, as in 3,4,8, makes each", "--q-bits")
    usual.sizes("fit", str, "MEMORY", "in place of --bits: the best for a Mac of, say, 24GB")
    usual.value("preset", str, "NAME", ", ".join(PRESETS))
    usual.value("time", str, "TIME", "take this long for a better result, as in 8h")
    usual.values("data", "SOURCE", "your own text or chats; see calibration, below", "--data-path")
    usual.value("adapter_path", str, "PATH", "a LoRA adapter to merge first")
    usual.switch("dry_run", "print the plan and stop, without fetching weights")
    usual.value("upload_repo", str, "OWNER/NAME", "publish on the Hub, if every check passes")

    job = Flags(parser, QuantizeSettings, "job")
    job.value("revision", str, "REV", "the hub model's branch, tag or commit")
    job.switch("text_only", "leave a vision tower out")
    job.switch(
        "allow_misreading", "go on although mlx-lm runs the source otherwise than transformers"
    )
    job.switch("overwrite", "replace a model in OUT, once the new one is complete")
    job.switch("restart", "discard the unfinished work of an earlier run")
    job.value(
        "plan_for", str, "MACS", "with --dry-run: other Macs, as in 'm4-max:128GB x2, thunderbolt'"
    )
    job.toggle("public", "let anyone see a new repository (default: only if the source is public)")
    job.trust_remote_code()

    stored = Flags(parser, QuantizeSettings, "precision")
    stored.toggle("uniform", "give every layer --bits; balanced and best otherwise mix them")
    stored.value(
        "group_size",
        int,
        "N",
        "weights that share a scale: 32, 64 or 128 (default: 64, or each layer's best)",
        "--q-group-size",
    )
    stored.value("mode", str, "NAME", f"affine, {', '.join(FLOAT_MODES)}", "--q-mode")
    stored.toggle("keep_mxfp4", "keep a source's own MXFP4 or INT4 values (default: from 4 bits)")
    stored.value(
        "embed_bits", int, "N", "for embeddings (default: --bits + 1, from 4 to 6; 8 at 8)"
    )
    stored.value("embed_group_size", int, "N", "for embeddings (default: --group-size)")
    stored.value("head_bits", int, "N", "for the output head (default: as embeddings)")
    stored.value("head_group_size", int, "N", "for the output head (default: as embeddings)")
    stored.values("layer_bits", "PATTERN=N", "bits for layers that match a glob; repeatable")
    stored.sizes(
        "target_bits", float, "X", "choose each layer's precision to store X bits a weight"
    )
    stored.sizes("target_size", str, "SIZE", "the same, for a size such as 14GB")
    stored.value("context", int, "N", "tokens that --fit leaves room for")
    stored.value("sizes", str, "LIST", "several of any kind, as in 4bit,3.5bpw,14GB,fit24GB,mxfp4")
    stored.value("dtype", str, "TYPE", "bfloat16, float16 or float32 (default: the source's)")

    about = _SOURCES.format("a mix of prose, code and other kinds")
    data = Flags(parser, QuantizeSettings, "calibration", f"--data takes {about}")
    _add_text_field(data)
    data.value(
        "num_samples", int, "N", "windows to calibrate on (default: by the model's widest layer)"
    )
    data.value(
        "sequence_length",
        int,
        "N",
        "tokens a window (default: 512)",
        "--max-seq-length",
    )
    data.value("batch_size", int, "N", "windows a gradient step, over all ranks")
    data.value("seed", int, "N", "decides windows and batches")

    stages = Flags(parser, QuantizeSettings, "stages (default: as the preset has them)")
    stages.toggle("rotation", "QuaRot: turn the weights to a basis without outliers, up to 4 bits")
    stages.toggle("awq", "AWQ: scale input channels; the source's adapters then do not fit")
    stages.toggle("range_search", "clipping: shrink each group's range where that lowers the error")
    stages.toggle("compensation", "GPTQ: let later columns absorb each rounding error")
    stages.toggle("correction", "asymmetric calibration (GPTAQ): offset earlier layers' errors")
    stages.toggle("sensitivity", "output Fisher: weigh errors by their effect on the predictions")
    stages.value("anneal_steps", int, "N", "ADMM steps a layer; 0 turns it off")
    stages.value("tesseraq_steps", int, "N", "TesseraQ steps a block; 0 turns it off")
    stages.value("distill_steps", int, "N", "steps of distq improve that follow; 0 turns it off")

    machines = Flags(parser, QuantizeSettings, "machines")
    add_memory_flag(machines)
    machines.value("work_dir", str, "DIR", "for what memory cannot hold (default: TMPDIR)")
    machines.value(
        "parallel", str, "MODE", "ranks share windows (data), or runs of blocks; or auto"
    )
    machines.value("backend", str, "NAME", "MLX's transport: mpi, ring or jaccl")
    machines.value("shares", str, "N,N", "each rank's share of the work (default: by its speed)")

    add_gate_flags(Flags(parser, QuantizeSettings, "checks"))
    mlx_lm_flags.add_flags(parser)


def read_job(options: argparse.Namespace) -> QuantizeSettings:
    mlx_lm_flags.translate(options)
    lists = [field for field in SIZE_FLAGS if isinstance(getattr(options, field), Several)]
    others = [
        field for field in SIZE_FLAGS if getattr(options, field) is not None and field not in lists
    ]
    if lists and (others or options.sizes):
        raise UsageError(
            f"{flag(lists[0])} lists sizes, and {flag([*others, 'sizes'][0])} sets another. "
            "Give them all in one list, like --sizes 4bit,14GB."
        )
    if lists:
        options.sizes = ",".join(as_sizes(field, getattr(options, field).text) for field in lists)
        vars(options).update(dict.fromkeys(lists))
    return fill(QuantizeSettings, options)


def add_data_flags(group: Flags, default: str) -> None:
    group.values("data", "SOURCE", _SOURCES.format(default))
    _add_text_field(group)


def _add_text_field(group: Flags) -> None:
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
    group.switch("behaviour", "compare answers, tool calls and a long context with the source's")
    for field, about in {
        "min_same_tokens": "fail if answers part from the source's after fewer tokens, on average",
        "min_tool_match": "fail if a smaller share of the source's tool calls is matched",
        "max_unended": "fail if a greater share of answers runs on where the source's end",
        "max_looping": "fail if a greater share of answers loops where the source's do not",
        "max_context_kl": "fail if KL is above X anywhere in a long context",
    }.items():
        group.value(field, float, "X", f"{about} ({BEHAVIOUR_GATES[field]} with --behaviour)")
    group.value("answer_length", int, "N", "the most tokens of an answer in those checks")
    group.value("long_context", int, "N", "the tokens of their long context")
    group.value("report", str, "FILE.html", "write the results as one self-contained page")
    group.values("prompt", "TEXT", "what the greedy generation answers; repeatable")
    lengths = f"{ANSWER_TOKENS}, or {ANSWER_TOKENS_ON_A_PAGE} with --report or --prompt"
    group.value("max_tokens", int, "N", f"tokens an answer; 0 skips it (default: {lengths})")


def add_memory_flag(group: Flags) -> None:
    about = "a rank's limit, or one for each, as in 96GB,auto (default: its share of what is free)"
    group.value("max_memory", str, "SIZE", about)
