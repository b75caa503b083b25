"""Inputs for a small model: text, and an image in whichever layout the model takes."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from sweep.configs import PATCHES, PLAIN_TOKENS
from torch import Tensor
from torch.utils._pytree import tree_leaves

_ROWS, _TEXT_TOKENS = 2, 14
_IMAGE_AT = 2  # tokens of text before the image
_PIXELS = "pixel_values_images", "pixel_values", "image_pixel_values", "image_patches", "flattened_patches"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each row has text and, if there are `images`, one of them with its placeholder tokens."""

    images: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    placeholders: int = 0

    def draw(self, model: Any, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        shape = _ROWS, _TEXT_TOKENS + self.placeholders
        ids = torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, shape, generator=generator)
        is_image = torch.zeros_like(ids)
        is_image[:, _IMAGE_AT : _IMAGE_AT + self.placeholders] = 1
        if self.placeholders:
            ids.masked_fill_(is_image.bool(), _setting(model.config, "image_token_id", "image_token_index") or 0)
            if start := _setting(model.config, "vision_start_token_id", "image_start_token_id"):
                ids[:, _IMAGE_AT - 1] = start
        labels = ids.masked_fill(is_image.bool(), -100)
        labels[0, :3] = -100
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        if "input_ids" not in inspect.signature(model.forward).parameters:  # an encoder that reads only the image
            inputs = {"labels": labels}
        inputs |= _accepted(model.forward, {"qformer_input_ids": ids, "mm_token_type_ids": is_image})
        if self.images:
            marks = "moe_mm_token_type_ids", "token_type_ids", "image_embeds_position_mask"
            sees_image = {"image_attention_mask": torch.ones_like(ids).unsqueeze(-1)}
            inputs |= self.images | _accepted(model.forward, dict.fromkeys(marks, is_image) | sees_image)
        return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def takes_images(model: Any) -> bool:
    return bool(_accepted(model.forward, dict.fromkeys(_PIXELS)))


def image_recipe(model: Any) -> Recipe:
    """The first layout with which the loss depends on the image. Raises what stood in the way, if there is none."""
    errors = []
    for images in _layouts(model):
        counts = _placeholder_counts(model, images)
        for placeholders in counts:
            recipe = Recipe(images, placeholders)
            try:
                if _reaches_loss(model, recipe.draw(model, 0), next(iter(images))):
                    return recipe
            except Exception as error:  # a wrong guess can fail in any way
                errors.append(error)
                if (wanted := re.search(r"features: (\d+)", str(error))) and int(wanted[1]) // _ROWS not in counts:
                    counts.append(int(wanted[1]) // _ROWS)
    raise errors[0] if errors else ValueError("the image does not reach the loss")


def _reaches_loss(model: Any, inputs: dict[str, Tensor], pixels: str) -> bool:
    image = inputs[pixels] = inputs[pixels].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(**inputs).loss, image, allow_unused=True)
    return gradient is not None and bool(gradient.isfinite().all() and gradient.any())


def _layouts(model: Any) -> Iterator[dict[str, Tensor]]:
    """The pixels come first in each, and then what the model's signature asks for beside them."""
    config, names = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    vision = getattr(vision, "vision_config", None) or getattr(vision, "sam_config", vision)
    patch = _setting(vision, "patch_size") or 16
    side = _setting(vision, "image_size") or PATCHES * patch
    frames = _setting(vision, "temporal_patch_size", "patch_temporal") or 1
    count, area = PATCHES**2, 3 * patch**2
    grid = torch.cartesian_prod(torch.arange(PATCHES), torch.arange(PATCHES))

    def each(value: Any) -> Tensor:
        return torch.as_tensor(value).expand(_ROWS, *torch.as_tensor(value).shape).clone()

    beside = {
        "image_grid_thw": each([1, PATCHES, PATCHES]),
        "image_merge_sizes": each(2),
        "image_sizes": each([side, side]),
        "image_position_ids": each(grid),
        "aspect_ratio_ids": each([1]),
        "aspect_ratio_mask": each([[1] * (_setting(vision, "max_num_tiles") or 1)]),
        **dict.fromkeys(("spatial_shapes", "target_sizes", "image_grid_hw"), each([PATCHES, PATCHES])),
    }
    image = 3, side, side
    if "image_grid_thw" in names or "image_grid_hw" in names:
        total = _ROWS * count
        shapes = [(total, frames * area), (total, 3, patch, patch), (total, 2 * patch, 2 * patch, 3)]
    elif "flattened_patches" in names:
        shapes = [(_ROWS, count, 2 + _setting(vision, "patch_embed_hidden_size"))]
    elif "spatial_shapes" in names or "image_position_ids" in names:
        shapes = [(_ROWS, count, area), (_ROWS, count, 3 * (_setting(vision, "model_patch_size") or patch) ** 2)]
        beside["pixel_attention_mask"] = each([1] * count)
    elif "target_sizes" in names:
        shapes = [(1, 3, patch, _ROWS * count * patch)]
    elif "aspect_ratio_ids" in names:
        shapes = [(_ROWS, 1, vision.max_num_tiles, *image)]
    else:
        shapes = [(_ROWS, *image), (_ROWS, 1, *image), (_ROWS, 2, *image), (_ROWS, count, area)]
    pixels = next(name for name in _PIXELS if name in names)
    generator = torch.Generator().manual_seed(0)
    for shape in shapes:
        values = torch.randn(shape, generator=generator)
        if pixels == "flattened_patches":
            values[..., :2] = grid + 1  # each patch starts with its row and column
        yield {pixels: values} | _accepted(model.forward, beside)
    yield {pixels: torch.randn(_ROWS, *image, generator=generator)}


def _placeholder_counts(model: Any, images: dict[str, Tensor]) -> list[int]:
    """The model's own count where it tells, and else the usual ones."""
    with contextlib.suppress(Exception), torch.no_grad():
        encode = getattr(model, "get_image_features", None) or model.base_model.get_image_features
        pixels, *_ = images.values()
        found = encode(pixels, **_accepted(encode, dict(list(images.items())[1:])))
        features = tree_leaves(getattr(found, "pooler_output", found))
        return [sum(x.numel() // x.shape[-1] for x in features) // _ROWS, PATCHES, 0]
    return [PATCHES, PATCHES**2, 1, 0]


def _accepted(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}


def _setting(config: Any, *names: str) -> Any:
    value = next((value for name in names if (value := getattr(config, name, None)) is not None), None)
    return value[0] if isinstance(value, (list, tuple)) else value
