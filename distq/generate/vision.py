"""Prompts with images, through mlx-vlm's models, processors and loop."""

import contextlib
from pathlib import Path
from typing import Any

from distq.errors import DistqError, UsageError, first_line
from distq.events import Listener
from distq.generate import prompts
from distq.generate.caches import quantizing
from distq.generate.decoding import Steps, Task
from distq.generate.runtime import Loading, made_ready, require_extra
from distq.settings.generate import Request
from distq.sources.folder import ModelFolder
from distq.sources.loading import custom_code, plainly_named


class VisionModel:
    def __init__(
        self, folder: ModelFolder, adapter: Path | None, trusted: bool, report: Listener
    ) -> None:
        if "vision_config" not in folder.config:
            raise DistqError(f"{folder.name} takes no images. Give a vision model.")
        require_extra("mlx_vlm", "vision", "--image")
        import mlx_vlm

        custom_code(folder, trusted)
        folder.fetch_weights()
        try:
            with plainly_named(folder.path) as path:
                self._lazy, self._processor = mlx_vlm.load(
                    str(path), adapter and str(adapter), lazy=True, trust_remote_code=trusted
                )
        except Exception as error:  # each model and processor fails in its own way
            raise DistqError(
                f"mlx-vlm cannot load {folder.name}: {first_line(error)}. Give a checkpoint with "
                "its vision tower and its processor's files."
            ) from error
        self._report = report

    def load(self, progress: Loading | None) -> Any:
        self.model = made_ready(self._lazy, self._report, progress)
        return self.model

    def inputs(self, request: Request) -> dict[str, Any]:
        """The prompt's tokens, with the images' places among them, and the pixels."""
        from mlx_vlm.prompt_utils import apply_chat_template
        from mlx_vlm.utils import prepare_inputs

        if request.ids:
            raise UsageError("A vision model takes no token ids. Give text, or messages.")
        processor, config = self._processor, self._lazy.config
        images = [read_image(name, request.max_image_size) for name in request.image]
        tokenizer = getattr(processor, "tokenizer", processor)
        templater = processor if prompts.has_template(processor) else tokenizer
        text = request.prompt
        if prompts.is_chat(templater, request):
            messages = apply_chat_template(
                processor, config, request.messages, return_messages=True, num_images=len(images)
            )
            text = prompts.render(templater, request, messages)
        ids = (getattr(config, name, None) for name in ("image_token_index", "image_token_id"))
        place = next((found for found in ids if found is not None), None)
        has_start = tokenizer.bos_token and str(text).startswith(tokenizer.bos_token)
        try:
            inputs: dict[str, Any] = prepare_inputs(
                processor,
                images=images or None,
                prompts=text,
                image_token_index=place,
                add_special_tokens=not has_start,
            )
            if images and place is not None and place not in inputs["input_ids"][0].tolist():
                raise ValueError("the prompt has no place for them")
        except (ValueError, IndexError, TypeError) as error:
            raise DistqError(
                f"The model's processor refused the images: {first_line(error)}. Without a chat "
                "template, put the model's image token in the prompt once for each."
            ) from error
        return inputs

    def decode(self, task: Task, inputs: dict[str, Any]) -> Steps:
        from mlx_vlm.generate import generate_step

        task.progress(0)
        step, rest = task.request.prefill_step_size, dict(inputs)
        steps = generate_step(
            rest.pop("input_ids"),
            self.model,
            rest.pop("pixel_values", None),
            rest.pop("attention_mask", None),
            max_tokens=task.max_tokens,
            sampler=task.sampler,
            logits_processors=task.processors,
            prefill_step_size=step,
            prompt_cache_checkpoint=lambda done, _: task.progress(done),
            prompt_cache_checkpoint_lengths=list(range(step, len(task.prompt), step)),
            **quantizing(task.request),
            **rest,
        )
        with contextlib.closing(steps):
            for token, logprobs in steps:
                yield token, logprobs, False


def read_image(name: str, longest_side: int) -> Any:
    """Upright, on white where it is transparent, and shrunk to fit."""
    from PIL import Image, ImageOps

    try:
        with Image.open(Path(name).expanduser()) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # converting would clip it to white
                image = image.point(lambda value: value / 257)
            image = image.convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DistqError(
            f"--image {name} cannot be read: {first_line(error)}. Give a PNG or JPEG file."
        ) from error
    image.thumbnail((longest_side, longest_side))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
