"""Lets a probe on the CPU learn which dtypes a module would return on an accelerator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


def in_fp16(dtypes: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same entries with fp16 in place of bf16. Probes try only bf16, since PyTorch promotes both alike."""
    return tuple(torch.float16 if dtype == torch.bfloat16 else dtype for dtype in dtypes)


@contextlib.contextmanager
def accelerator_autocast() -> Iterator[None]:
    """What autocast to bf16 does on an accelerator, for CPU tensors."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)  # for a module that asks without naming a device
    try:
        with torch.autocast("cpu", torch.bfloat16), _Widening():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)


class _Widening(TorchFunctionMode):
    """Gives fp32 arguments to those of the probed functions that an accelerator's autocast runs in fp32."""

    def __init__(self) -> None:
        super().__init__()
        self.names = {"layer_norm", "pow", "__pow__", "square", "rsqrt", "reciprocal", "__rdiv__", "sum", "softmax"}
        if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):  # not in every release
            self.names.add("rms_norm")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in self.names and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **(kwargs or {}))
