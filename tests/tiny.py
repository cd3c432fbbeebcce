"""Tiny random models, with the outlier channels and uneven norms that show a wrong fold."""

import contextlib
import importlib
import json
import os
import time
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from distq.plan.training import TrainingPlan
from distq.run.journal import Journal
from distq.training.trainer import Trainer

VOCABULARY = 384
REAL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the slow checks
_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "llama": _LLAMA,
    "gemma": _LLAMA | {"head_dim": 32},
    "gemma2": _LLAMA | {"head_dim": 32},
    "phi3": _LLAMA,
    "mimo": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": _LLAMA
    | {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "layer_types": ["conv", "full_attention"],
    }
    | {
        "block_dim": 128,
        "block_ff_dim": 128,
        "block_multiple_of": 64,
        "block_ffn_dim_multiplier": 1.0,
    }
    | {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": True},
    "gpt2": {
        "n_ctx": 128,
        "n_embd": 128,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 128,
        "layer_norm_epsilon": 1e-5,
    },
    "gpt_neox": {
        "max_position_embeddings": 128,
        "hidden_size": 128,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000,
        "rotary_pct": 0.25,
    },
}


def job(model, output, data):
    return [
        *("quantize", "-m", model, "--mlx-path", output, "--data", data),
        *("--num-samples", 13, "--sequence-length", 48, "--preset", "fast"),
    ]


def prose(words, seed):
    """Made-up words with Zipf's frequencies, in lines."""
    lexicon_random = np.random.default_rng(0)
    lexicon = [
        "".join(lexicon_random.choice(list("aeioubdklmnrsté"), lexicon_random.integers(2, 7)))
        for _ in range(400)
    ]
    chosen = np.random.default_rng(seed).zipf(1.2, words) % len(lexicon)
    return "".join(lexicon[i] + (".\n" if n % 12 == 11 else " ") for n, i in enumerate(chosen))


def save_model(folder, model_type, dtype="bfloat16", bos=True, chat=False, spiky=False, **changes):
    """spiky: with outliers in its weights and none in its norms, which suits a rotation."""
    config = {"model_type": model_type, "vocab_size": VOCABULARY, "torch_dtype": dtype}
    config |= CONFIGS[model_type] | changes
    module = importlib.import_module(f"mlx_lm.models.{model_type}")
    model = module.Model(module.ModelArgs.from_dict(config))
    random = np.random.default_rng(1)
    weights = {
        name: mx.array(
            (_spiky if spiky else _random_like)(name, array.shape, random), getattr(mx, dtype)
        )
        for name, array in tree_flatten(model.parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, bos, chat)
    return folder


def save_tokenizer(folder, bos=True, chat=False, seed=0):
    """Byte-level BPE whose BOS has id 0."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(2000, seed)], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if chat:
        (folder / "chat_template.jinja").write_text(
            "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}[assistant]{% endif %}"
        )


def _random_like(name, shape, random):
    values = random.normal(size=shape)
    if name.endswith("bias"):
        return 0.1 * values
    if len(shape) == 1:
        gains = np.exp(0.3 * values)
        gains[random.choice(shape[0], max(1, shape[0] // 32))] *= 5
        return 0.7 * gains
    return values / np.sqrt(shape[-1])


def _spiky(name, shape, random):
    if len(shape) == 1:
        return np.ones(shape)
    return _random_like(name, shape, random) * (0.5 + 6 * (random.random(shape) < 0.02))


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@contextlib.contextmanager
def interrupted_after(entry):
    """A job in this process is stopped as by Ctrl-C, once it has journaled an entry."""
    write = Journal.write

    def then_stop(journal, name, *rest):
        write(journal, name, *rest)
        if name == entry:
            raise KeyboardInterrupt

    with mock.patch.object(Journal, "write", then_stop):
        yield


@contextlib.contextmanager
def on_the_cpu():
    """This process, and those that it starts."""
    with mock.patch.dict(os.environ, DISTQ_DEVICE="cpu"), mx.stream(mx.cpu):
        yield


def short_passes():
    """However much --time there is, a pass takes at most 1,024 tokens, and few steps."""
    return mock.patch.multiple("distq.plan.text", _MOST_TOKENS=1024 // 8, _MOST_PASSES=1 / 8)


@contextlib.contextmanager
def steps_for_seconds():
    """Training's clock moves only by a second a step, so that no test depends on a real time."""
    now, train = [time.monotonic()], Trainer.train

    def counted(trainer, windows, *rest):
        now[0] += len(windows) / trainer.plan.batch
        train(trainer, windows, *rest)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Trainer, "train", counted))
        patches.enter_context(mock.patch.object(TrainingPlan, "step_seconds", 1))
        # A pass takes no time by that clock, and is short.
        patches.enter_context(mock.patch("distq.rerounding._FOR_THE_PASS", 1000))
        patches.enter_context(short_passes())
        for module in ("training.clock", "improvement", "commands", "rerounding", "run.pace"):
            clock = SimpleNamespace(monotonic=lambda: now[0])
            patches.enter_context(mock.patch(f"distq.{module}.time", clock))
        yield
