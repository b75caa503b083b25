"""The interface between a `Segment` and the steps that it is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class CallState(NamedTuple):
    """What a call depends on beyond its tensors' shapes, strides and dtypes."""

    autocast: torch.dtype | None
    kernels: bool  # the Triton kernels serve the call's device and dtypes
    widens: bool  # autocast, if it is on, runs PyTorch's norms in fp32
    has_fp8: bool = True
    recomputed: bool = False  # backward recomputes the norm's result for the matmuls that read it, so it is not saved
    feeds_matmuls: bool = False  # only matmuls read the first result, so it may be rounded to their dtype at once
    feeds_fp8: bool = False  # those matmuls need that result only in FP8, so an `Operand` may take its place
    # For each input that is only a view of the result of a step with `takes_deferred_gradient`, that result's width.
    fp8_sources: tuple[int | None, ...] = ()

    def matmul_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype if self.autocast is None or x.dtype == torch.float64 else self.autocast


class BoundStep(NamedTuple):
    """A step specialised to its inputs' shapes and dtypes. Its functions run with no autograd and no checks."""

    outputs: Sequence[Tensor]  # on the meta device
    # `(*tensors) -> outputs, saved`. A partial on tensors in place of the outputs is work that backward can skip.
    forward: Callable[..., tuple[Any, Sequence[Tensor | None]]]
    # `(saved, recompute, *d_outputs) -> d_tensors`, where `recompute()` gives the first input if that was not saved.
    # The gradient of a contiguous tensor may come and go with its leading axes flattened.
    backward: Callable[..., Sequence[Tensor | None]]
    recompute: Callable[[Sequence[Any]], Tensor] | None = None  # the first output again, from what was saved


class Step(Protocol):
    """One fusable operation of a layer, as a frozen dataclass. Its inputs are tensors, and then Python numbers.

    A step may also have these attributes, which `Segment` looks for:

    - `is_matmul`: it rounds its first input to `CallState.matmul_dtype`, and reads it in no other way.
    - `is_view`: its output is a view of its first input.
    - `packed`: the positions of the inputs that hold quantised weights, which may have any dtype and shape.
    - `takes_fp8_input`: its first input may be an FP8 `Operand`: by rows in forward, and by columns from `recompute`.
    - `takes_deferred_gradient`: an output's gradient may be a `DeferredGradient`.
    """

    def suits(self, state: CallState, *inputs: Any) -> bool:
        """Whether it computes what the model's own code would for these inputs: plain floats on one device."""

    def apply(self, *inputs: Any) -> Sequence[Tensor]:
        """Runs the step by ops that have their own autograd, for a tracer or where `bind` returns None."""

    def bind(self, state: CallState, *inputs: Any) -> BoundStep | None:
        """Specialises the step to meta tensors that suit it. None if it has no fused form for them."""


def on_meta(shape: Sequence[int], dtype: torch.dtype, *sources: Tensor | None) -> Tensor:
    """A contiguous meta tensor that requires a gradient if any of the `sources` does."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=is_trained(*sources))


def is_trained(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)
