"""What a `Segment` is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class CallState(NamedTuple):
    """What a call depends on beyond its tensors' shapes, strides and dtypes."""

    autocast: torch.dtype | None
    kernels: bool  # they serve the call's device and dtypes
    widens: bool  # autocast, if it is on, runs PyTorch's norms in fp32
    has_fp8: bool = True
    recomputed: bool = False  # backward computes again what passes between a norm and the matmuls that read it
    feeds_matmuls: bool = False  # only they read the first result, so it may be rounded to their dtype at once
    feeds_fp8: bool = False  # they need only its FP8 operands, which may take its place
    # For each input that is only a view of the result of a step with `takes_deferred_gradient`, that result's width.
    fp8_sources: tuple[int | None, ...] = ()

    def matmul_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype if self.autocast is None or x.dtype == torch.float64 else self.autocast


class BoundStep(NamedTuple):
    """A step with all worked out that does not depend on values. Its functions run with no autograd and no checks."""

    outputs: Sequence[Tensor]  # on the meta device
    # `(*tensors) -> outputs, saved`. A partial on tensors in place of the outputs is work that backward can skip.
    forward: Callable[..., tuple[Any, Sequence[Tensor | None]]]
    # `(saved, recompute, *d_outputs) -> d_tensors`, where `recompute()` gives the first input if that was not saved.
    # The gradient of a contiguous tensor may come and go with its leading axes flattened.
    backward: Callable[..., Sequence[Tensor | None]]
    recompute: Callable[[Sequence[Any]], Tensor] | None = None  # the first output again, from what was saved


class Step(Protocol):
    """A frozen dataclass. Its inputs are tensors, and then numbers.

    One that sets `is_matmul` rounds its first input to `CallState.matmul_dtype`, and reads it in no other way. One that
    has `packed` lists there the inputs that hold quantised weights, which may have any dtype and shape. One that sets
    `takes_fp8_input` accepts an `fp8.Operand` for its first input: by rows in forward, and by columns from `recompute`.
    One that sets `takes_deferred_gradient` accepts an `fp8.DeferredGradient` for a result's gradient.
    """

    def suits(self, state: CallState, *inputs: Any) -> bool:
        """Whether it computes what the model's own code would. The tensors are plain, floating and on one device."""

    def apply(self, *inputs: Any) -> Sequence[Tensor]:
        """By ops that have autograd of their own, for a tracer or where `bind` gives None."""

    def bind(self, state: CallState, *inputs: Any) -> BoundStep | None:
        """For meta tensors that suit it."""


def on_meta(shape: Sequence[int], dtype: torch.dtype, *sources: Tensor | None) -> Tensor:
    """A contiguous result of these sources."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=is_trained(*sources))


def is_trained(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)
