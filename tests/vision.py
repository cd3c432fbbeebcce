"""Tiny random vision-language models, named and laid out as their Hugging Face releases are."""

import copy
import importlib
import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm.utils import update_module_configs
from PIL import Image
from tokenizers import Tokenizer

from tests import tiny

# The tokenizer gains four tokens for images, with these ids.
IMAGE, START, END, OTHER = range(tiny.VOCABULARY, tiny.VOCABULARY + 4)
_VOCABULARY = {"vocab_size": tiny.VOCABULARY + 4, "eos_token_id": 1}
_TEXT = tiny.CONFIGS["llama"] | _VOCABULARY | {"head_dim": 32}
_MROPE = {"rope_scaling": {"type": "default", "mrope_section": [4, 6, 6]}}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 14}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
_CLIP_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START, "video_token_id": OTHER}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "preprocessor": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14}
    | {"min_pixels": 56 * 56, "max_pixels": 56 * 56},
}

# names: prefixes in mlx-vlm, and what they are in a release.
FAMILIES = {
    "qwen2_5_vl": _QWEN
    | {
        "config": _TEXT
        | _MROPE
        | _QWEN_IDS
        | {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [0]}},
        "names": {"vision_tower.": "visual.", "language_model.": ""},
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
    },
    "qwen3_vl": _QWEN
    | {
        "config": _QWEN_IDS
        | {
            "text_config": _TEXT | _MROPE | {"model_type": "qwen3_vl_text"},
            "vision_config": _QWEN_TOWER
            | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        },
        "names": {
            "vision_tower.": "model.visual.",
            "language_model.model.": "model.language_model.",
            "language_model.": "",
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
    "gemma3": {
        "config": {
            "text_config": _TEXT
            | {"model_type": "gemma3_text", "tie_word_embeddings": True, "mm_tokens_per_image": 4}
            | {"sliding_window_pattern": 2},
            "vision_config": _CLIP_TOWER | {"model_type": "siglip_vision_model"},
            "image_token_index": IMAGE,
            "pad_token_id": OTHER,
        },
        "names": {"language_model.lm_head.": None},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<pad>"],
        "marker": "<start_of_image>",
        "preprocessor": {"image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 56, "width": 56}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    },
    "idefics3": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _CLIP_TOWER | {"model_type": "idefics3", "num_channels": 3},
            "image_token_id": IMAGE,
            "scale_factor": 2,
        },
        "names": {
            "language_model.lm_head.": "lm_head.",
            "language_model.": "model.text_model.",
            "": "model.",
        },
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<pad>"],
        "marker": "<image>",
        "preprocessor": {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 56}}
        | {"do_image_splitting": False},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    },
    "mistral3": {
        "config": {
            "text_config": _TEXT | {"model_type": "mistral"},
            "vision_config": _CLIP_TOWER | {"model_type": "pixtral", "head_dim": 16},
            "image_token_index": IMAGE,
            "spatial_merge_size": 2,
        },
        "names": {"vision_tower.vision_model.": "vision_tower."},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<pad>"],
        "marker": "[IMG]",
        "preprocessor": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14}
        | {"size": {"longest_edge": 56}},
        "processor": {"processor_class": "PixtralProcessor"},
    },
}


def save_model(folder, model_type="qwen2_5_vl"):
    family = FAMILIES[model_type]
    config = {"model_type": model_type, "torch_dtype": "bfloat16"} | _VOCABULARY | family["config"]
    module = importlib.import_module(f"mlx_vlm.models.{model_type}")
    given = copy.deepcopy(config)
    arguments = module.ModelConfig.from_dict(given)
    model = module.Model(update_module_configs(arguments, module, given, ["text", "vision"]))
    random, weights = np.random.default_rng(1), {}
    for name, array in tree_flatten(model.parameters()):
        values = tiny._random_like(name, array.shape, random)
        if array.ndim > 3:  # PyTorch puts a convolution's input channels second
            values = np.moveaxis(values, -1, 1) / array.shape[-2]
        prefix = next((prefix for prefix in family["names"] if name.startswith(prefix)), "")
        if (released := family["names"].get(prefix, "")) is not None:
            weights[released + name.removeprefix(prefix)] = mx.array(values, mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    _save_processor(folder, family)
    return folder


def save_image(file, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((56, 56)).save(file)
    return file


def _save_processor(folder, family):
    tiny.save_tokenizer(folder, bos=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(family["tokens"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["pad_token"] = family["tokens"][3]
    roles = ("image_token", "boi_token", "eoi_token")
    config["extra_special_tokens"] = dict(zip(roles, family["tokens"], strict=False))
    for name, document in (
        ("tokenizer", config),
        ("preprocessor", family["preprocessor"] | family["processor"]),
        ("processor", family["processor"]),
    ):
        (folder / f"{name}_config.json").write_text(json.dumps(document))
    (folder / "chat_template.jinja").write_text(
        "<s>{% for m in messages %}[{{ m.role }}]"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + family["marker"] + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
