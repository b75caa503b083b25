"""Emulates FP8 in a plain model with PyTorch code, as the baseline for a patched model in FP8."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

from tigon.ops.fp8.reference import fp8_linear


@contextlib.contextmanager
def emulating_fp8(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Within this context, the named linear layers round their operands to FP8. Their adapters do not."""
    with contextlib.ExitStack() as stack:
        for name in names:
            layer = getattr(module := model.get_submodule(name), "base_layer", module)
            stack.enter_context(mock.patch.object(layer, "forward", functools.partial(_forward, layer)))
        yield


def _forward(layer: Any, x: Tensor) -> Tensor:
    return fp8_linear(x, layer.weight, layer.bias)
