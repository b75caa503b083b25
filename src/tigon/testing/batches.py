"""Makes up training batches for any language model, of text or with an image."""

import re
from typing import Any

import torch
from torch import Tensor

BATCH = (2, 64)  # rows and tokens
_IMAGE_SIDE = 224
_PROMPT_LENGTH = 5  # labels that are ignored at the start of the first row


def text_batch(model: Any, seed: int) -> dict[str, Tensor]:
    """A padded batch of random tokens, without those that the config gives a meaning, such as an image's."""
    vocabulary = min(model.config.get_text_config().vocab_size, len(model.get_input_embeddings().weight))
    weights = torch.ones(vocabulary)
    weights[[token for token in _special_tokens(model.config.to_dict()) if 0 <= token < vocabulary]] = 0
    rows, length = BATCH
    length = min(length, getattr(model.config.get_text_config(), "max_position_embeddings", None) or length)
    generator = torch.Generator().manual_seed(seed)
    ids = weights.multinomial(rows * length, replacement=True, generator=generator).view(rows, length).to(model.device)
    labels = ids.clone()
    labels[0, :_PROMPT_LENGTH] = -100
    mask = torch.ones_like(ids)
    mask[-1, length - length // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": labels.masked_fill(mask == 0, -100)}


def image_batch(model: Any, seed: int, processor: Any) -> dict[str, Any]:
    """One chat about an image of noise, answered with random tokens."""
    from PIL import Image

    shape = _IMAGE_SIDE, _IMAGE_SIDE, 3
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    answer = processor.decode(text_batch(model, seed)["input_ids"][0], skip_special_tokens=True)
    chat = [
        {"role": "user", "content": [{"type": "image", "image": Image.fromarray(pixels.numpy())}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    inputs = inputs.to(model.device, model.dtype)
    ids = inputs["input_ids"]
    special = torch.isin(ids, ids.new_tensor(_special_tokens(model.config.to_dict())))
    return {**inputs, "labels": ids.masked_fill(special, -100)}


def _special_tokens(fields: dict[str, Any]) -> list[int]:
    tokens = []
    for key, value in fields.items():
        if isinstance(value, dict):
            tokens += _special_tokens(value)
        elif re.search(r"token_(ids?|index)$", str(key)):
            tokens += [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]
    return tokens
