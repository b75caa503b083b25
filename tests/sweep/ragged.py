"""A model's step on padded and packed batches, and whether its layers are spared the padding."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from sweep.batches import Recipe
from sweep.outcome import Coverage
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tigon
from tigon.runtime.device import force_limits
from tigon.testing import steps
from tigon.testing.steps import Comparison, NoReference, compare_steps

_PADS = 2, 5  # in each row
_PER_TOKEN = re.compile("input_ids|labels|token_type|position_mask|image_attention_mask")
_OTHER_MIXERS = re.compile("Mamba|Conv1d|ShortConv|Recurrent|Rwkv|LSTM|Delta|Lightning|LinearAtt|Kda|Ssm|SSM")


def padded(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each row loses the end of its text, and the last is padded to the left. No pad predicts a scored label."""
    found = {name: x.clone() for name, x in inputs.items()}
    for row, pads in enumerate(_PADS):
        found["attention_mask"][row, -pads:], found["labels"][row, -pads:] = 0, -100
    found["labels"][-1, 0] = -100
    for name, x in found.items():
        if name == "attention_mask" or _PER_TOKEN.search(name):
            x[-1] = x[-1].roll(_PADS[-1], 0)
    return found


def packed(inputs: dict[str, Tensor]) -> dict[str, Any]:
    rows, length = inputs["labels"].shape
    at = torch.arange(length, device=inputs["labels"].device)
    positions = torch.stack([at.where(at < cut, at - cut) for cut in range(length - 3 - rows, length - 3)])
    found = {name: x for name, x in inputs.items() if name != "attention_mask"}
    return found | {"position_ids": positions, "use_cache": False}


def comparisons(model: Any, recipe: Recipe) -> Iterator[tuple[str, Comparison]]:
    """Of those batches that the plain model takes."""
    layouts = {
        "padded": lambda seed: padded(recipe.draw(model, seed)),
        "packed": lambda seed: packed(recipe.draw(model, seed)),
    }
    for layout, draw in layouts.items() if "attention_mask" in recipe.draw(model, 0) else ():
        # The plain model's recurrences run on through packed samples, so it is no reference for fused ones there.
        patch = functools.partial(steps.patch, linear_attention=layout != "packed")
        with contextlib.suppress(NoReference):
            with mock.patch.object(steps, "patch", patch):
                found = compare_steps(model, draw)
            yield layout, found


def without_attention_dropout(model: Any) -> None:
    for module in model.modules():
        if re.search("Attention|Attn", type(module).__name__):
            for name, value in list(vars(module).items()):
                if "drop" in name and type(value) is float:
                    setattr(module, name, 0.0)
            for child in module.children():
                if isinstance(child, nn.Dropout):
                    child.p = 0.0


def has_only_attention(model: Any) -> bool:
    is_causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    text = [type(x).__name__ for name, x in model.named_modules() if not re.search("vis|audio|image|embed", name)]
    return is_causal and any(re.search("Attention|Attn", x) for x in text) and not any(map(_OTHER_MIXERS.search, text))


class Rows(TorchDispatchMode):
    """The most rows of any tensor that is multiplied by one of these weights."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.addresses, self.most = {x.data_ptr() for x in weights}, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if is_matmul and args[-1].data_ptr() in self.addresses:
            self.most = max(self.most, len(args[-2]))
        return func(*args, **kwargs or {})


def coverage(model: Any, recipe: Recipe) -> Coverage:
    """On text alone, if the model takes that: the tokens of an image may see each other both ways."""
    try:
        model(**(inputs := padded(Recipe().draw(model, 0))))
    except ValueError:
        inputs = padded(recipe.draw(model, 0))
    layer = re.compile(r"(^|\.)(layers?|h|blocks)\.\d+\.")
    named = [(name, x) for name, x in model.named_parameters() if not re.search("vis|audio|image|expert", name)]
    tigon.patch(model)
    try:
        with force_limits(worth_unpadding=0), Rows([x for name, x in named if layer.search(name)]) as seen:
            model(**inputs)
        report = tigon.explain(model)
    finally:
        tigon.unpatch(model)
    if 0 < seen.most <= inputs["attention_mask"].sum():
        return Coverage(1, 1)
    backbones = [name for name, x in model.named_modules() if hasattr(x, "post_init") and name in report.skipped]
    reasons = [report.skipped[name] for name in backbones if name and "reach" not in report.skipped[name]]
    return Coverage(0, 1, reasons[-1:] or ["its padding is kept, because its attention or its mask is its own code"])
