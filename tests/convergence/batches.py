"""Training batches from text and a picture that are installed already."""

import importlib.resources

import numpy as np
import torch
from PIL import Image
from tiny_models import IMAGE, IMAGE_END, IMAGE_SIDE, IMAGE_START, IMAGE_TOKENS, PATCH_SIDE

from tigon.demo.batches import draw_batches
from tigon.demo.text import python_reference

SEQUENCES, LENGTH = 2, 12  # few tokens, because the interpreter's time grows with them
PICTURE = "drawing/tests/baseline/test_house_with_colors.png"  # in NetworkX, which PyTorch depends on


def training_batches(model_type, steps, seed):
    """The keyword arguments of each step's call. A token is an ASCII character."""
    text = torch.tensor(list(python_reference().encode("ascii", "ignore")))
    start = int(torch.randint(len(text) // 2, (), generator=torch.Generator().manual_seed(seed)))
    windows = draw_batches(text[start:], steps, SEQUENCES, LENGTH)
    if model_type not in _IMAGE_INPUTS:
        return [{"input_ids": ids, "labels": ids} for ids in windows]

    placeholder = torch.tensor([IMAGE_START, *[IMAGE] * IMAGE_TOKENS, IMAGE_END])
    windows[..., : len(placeholder)] = placeholder
    labels = windows.masked_fill(torch.isin(windows, placeholder), -100)
    images = _crops(steps * SEQUENCES, seed).split(SEQUENCES)
    return [
        {"input_ids": ids, "labels": step_labels} | _IMAGE_INPUTS[model_type](pixels, (ids == IMAGE).int())
        for ids, step_labels, pixels in zip(windows, labels, images, strict=True)
    ]


def _crops(count, seed):
    """[count, 3, side, side] random parts of the picture, in [-1, 1] and exact in bf16."""
    with (importlib.resources.files("networkx") / PICTURE).open("rb") as file:
        picture = Image.open(file).convert("RGB").resize((2 * IMAGE_SIDE, 2 * IMAGE_SIDE))
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 128 - 1
    corners = torch.randint(IMAGE_SIDE + 1, (count, 2), generator=torch.Generator().manual_seed(seed))
    return torch.stack([pixels[:, top : top + IMAGE_SIDE, left : left + IMAGE_SIDE] for top, left in corners])


def _gemma3_inputs(pixels, is_image):
    return {"pixel_values": pixels, "token_type_ids": is_image}


def _qwen2_vl_inputs(pixels, is_image):
    """Its tower takes a row for each patch, in 2 x 2 groups, and sees a still image as two equal frames."""
    side = IMAGE_SIDE // PATCH_SIDE
    grouped = pixels.view(-1, 3, side // 2, 2, PATCH_SIDE, side // 2, 2, PATCH_SIDE).permute(0, 2, 5, 3, 6, 1, 4, 7)
    patches = grouped.reshape(-1, 3, 1, PATCH_SIDE**2).expand(-1, -1, 2, -1).flatten(1)
    grid = torch.tensor([[1, side, side]] * len(pixels))
    return {"pixel_values": patches, "image_grid_thw": grid, "mm_token_type_ids": is_image}


_IMAGE_INPUTS = {"gemma3": _gemma3_inputs, "qwen2_vl": _qwen2_vl_inputs}
