"""Logits that are not computed until it is known what they are for.

The model's own code scales, caps, casts, slices and flattens them. If it then takes their cross entropy, the
head runs the fused loss. On any other use they become the tensors that they would have been.
"""

import math
import sys
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from tigon.patching.adapters import sizes_of
from tigon.patching.loss.tape import UNFUSE, Step, Tape


def call_for_loss(head: nn.Module, hidden: Tensor, **arguments: Any) -> Any:
    """A fused head's loss, or None if its weight does not allow it.

    FSDP's `output_dtype` is meant for logits: in 16 bits a summed loss may overflow, and the factor that comes back
    to it is rounded. So the head also hands its loss to `keep`, as it was before that cast.
    """
    kept = []

    def keep(loss: Any) -> Any:
        kept.append(loss)
        return loss

    loss = nn.Module.__call__(head, hidden, keep=keep, **arguments)
    if type(loss) is tuple:  # with the log-probabilities
        return loss if loss[0].dtype == kept[0][0].dtype else kept[0]
    return loss if loss is None or loss.dtype == kept[0].dtype else kept[0]


class LazyLogits:
    """`scale * head(hidden)[..., :classes]`, or `cap * tanh` of that.

    Under Dynamo, which can trace through a plain object, it is no `Tensor`.
    """

    dtype: Any = None  # hides the read-only one of `_LazyTensor`'s other base

    def __init__(
        self,
        tape: Tape,
        hidden: Tensor,
        classes: int,
        dtype: torch.dtype,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.tape, self.position = tape, len(tape.steps)
        self.hidden, self.classes, self.dtype, self.scale, self.cap = hidden, classes, dtype, scale, cap

    @staticmethod
    def of(head: Any, hidden: Tensor) -> "LazyLogits":
        tape = Tape(head, hidden)
        dtype = hidden.dtype if tape.autocast_dtype is None or hidden.dtype == torch.float64 else tape.autocast_dtype
        sizes = sizes_of(head)
        assert sizes is not None
        return (LazyLogits if torch.compiler.is_compiling() else _LazyTensor)(tape, hidden, sizes[1], dtype)

    def materialise(self) -> Tensor:
        return self.tape.replay()[self.position]

    def _then(self, step: Step, **changes: Any) -> Any:
        """Records the step, and returns lazy logits with these changed fields.

        If the tape is closed, it runs the step.
        """
        if not self.tape.is_open():
            return step(self.materialise())
        self.tape.steps.append((self.position, step))
        state = {name: getattr(self, name) for name in ("hidden", "classes", "dtype", "scale", "cap")}
        return type(self)(self.tape, **{**state, **changes})

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.classes))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, factor: Any) -> Any:
        if not _is_positive_number(factor):
            return self.materialise() * materialised(factor)
        change = {"scale": self.scale * factor} if self.cap is None else {"cap": self.cap * factor}
        return self._then(lambda logits: logits * factor, **change)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        if not _is_positive_number(divisor):
            return self.materialise() / materialised(divisor)
        change = {"scale": self.scale / divisor} if self.cap is None else {"cap": self.cap / divisor}
        return self._then(lambda logits: logits / divisor, **change)

    def tanh(self) -> Any:
        return self._then(torch.tanh, cap=1.0) if self.cap is None else self.materialise().tanh()

    def contiguous(self) -> Any:
        return self._then(lambda logits: logits.contiguous())

    def to(self, *args: Any, **kwargs: Any) -> Any:
        targets = [*args, *kwargs.values()]
        if len(targets) == 1 and isinstance(target := targets[0], (torch.dtype, torch.device)):
            if target in (self.dtype, self.device):
                return self
            if target == torch.float32:
                return self.float()
        return self.materialise().to(*materialised(args), **materialised(kwargs))

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped(lambda logits: logits.reshape(*shape), shape)

    def view(self, *shape: Any) -> Any:
        return self._reshaped(lambda logits: logits.view(*shape), shape)

    def flatten(self, start_dim: Any = 0, end_dim: Any = -1) -> Any:
        def step(logits: Tensor) -> Tensor:
            return logits.flatten(start_dim, end_dim)

        if not (type(start_dim) is type(end_dim) is int) or end_dim in (-1, self.ndim - 1):
            return step(self.materialise())
        return self._then(step, hidden=self.hidden.flatten(start_dim, end_dim))

    def _reshaped(self, step: Step, shape: Any) -> Any:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        if not sizes or sizes[-1] != self.classes:
            return step(self.materialise())
        return self._then(step, hidden=self.hidden.reshape(*sizes[:-1], self.hidden.shape[-1]))

    def __getitem__(self, index: Any) -> Any:
        def step(logits: Tensor) -> Tensor:
            return logits[index]

        if isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim < self.ndim:
            return self._then(step, hidden=self.hidden[index])
        parts: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
        others = [part for part in parts if not isinstance(part, slice)]
        if not parts or len(others) > 1 or any(part is not ... for part in others):  # PyTorch takes several ellipses
            return step(self.materialise())
        if len(parts) > self.ndim and parts[-1] is ...:  # it stands for no axis
            parts = parts[:-1]
        leading, last = parts[:-1], parts[-1]
        if last is ... or (len(parts) < self.ndim and all(part is not ... for part in leading)):
            return self._then(step, hidden=self.hidden[index])
        # The last slice is over the classes. Dropping the padding at the end of a vocabulary can be fused.
        if last.start is not None or last.step is not None:
            return step(self.materialise())
        return self._then(step, hidden=self.hidden[(*leading, slice(None))], classes=len(range(self.classes)[last]))

    def fused_cross_entropy(
        self, target: Any, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, **rest: Any
    ) -> Tensor | None:
        """The fused loss, or None for a call that it does not cover."""
        if not (self.tape.is_open() and self.ndim == 2 and all(value is None for value in rest.values())):
            return None
        if type(target) is not Tensor or target.dtype != torch.int64 or target.shape != self.hidden.shape[:1]:
            return None
        for watch in self.tape.deferral.watches:
            watch.on_loss(self.hidden, target, ignore_index)
        request = self.tape.deferral.request
        alignment = None if request is None else request.align(target, ignore_index)
        loss = self.tape.call_head(
            call_for_loss,
            self.hidden,
            target=target,
            classes=self.classes,
            with_logprobs=request is not None,
            logit_scale=self.scale if self.cap is None else self.scale * self.cap,
            softcap=self.cap,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        if loss is None:
            self.tape.why_real = "the head's weight is quantised or sharded"
            return None
        self.tape.fused, self.tape.deferral.why_real = True, None
        if request is not None:
            loss, logprobs = loss
            request.record(logprobs.float() if self.dtype == torch.float32 else logprobs, alignment)
        return loss.float() if self.dtype == torch.float32 else loss

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(logits := args[0], LazyLogits):
            if func is torch.tanh and not kwargs:
                return logits.tanh()
            if func is torch.flatten:
                return logits.flatten(*args[1:], **kwargs)
            if func is F.cross_entropy and len(args) == 2:
                loss = logits.fused_cross_entropy(args[1], **kwargs)
                if loss is not None:
                    return loss
        return unwrapped(func)(*materialised(args), **materialised(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            return getattr(self.materialise(), name)
        return _real_method(name).__get__(self)  # computes nothing until it is called, so `hasattr` is free

    def float(self) -> Any:  # last, because it hides the builtin from the annotations below it
        return self._then(lambda logits: logits.float(), dtype=torch.float32)


class _LazyTensor(LazyLogits, Tensor):  # type: ignore[misc, override]
    """Lazy logits that are also a `Tensor` without memory, for code that asks `torch.is_tensor`."""

    def __new__(cls, tape: Tape, hidden: Tensor, classes: int, dtype: torch.dtype, **_: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, (*hidden.shape[:-1], classes), dtype=dtype, device=hidden.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"This model hands its logits to {func} in a way that the fused loss cannot follow. {UNFUSE}"
        )


def _real_method(name: str) -> Any:
    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.materialise(), name)(*materialised(args), **materialised(kwargs))

    return method


# Python looks operators up on the class, where `__getattr__` does not see them.
for _operator in (
    "add", "radd", "iadd", "sub", "rsub", "isub", "imul", "rtruediv", "itruediv", "pow", "rpow", "ipow", "matmul",
    "rmatmul", "floordiv", "mod", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "setitem", "len", "iter",
):  # fmt: skip
    setattr(LazyLogits, f"__{_operator}__", _real_method(f"__{_operator}__"))


def materialised(value: Any) -> Any:
    """The same arguments, with tensors in place of lazy logits."""
    if isinstance(value, LazyLogits):
        return value.materialise()
    if type(value) in (tuple, list):
        return type(value)([materialised(item) for item in value])
    if type(value) is dict:
        return {key: materialised(item) for key, item in value.items()}
    return value


def unwrapped(func: Any) -> Any:
    """The function that a `__torch_function__` should call for `func`.

    A function of `F` passes whatever its name is bound to now. If other code has wrapped it, that wrapper has already
    run, so this returns the original.
    """
    if torch.compiler.is_compiling() or sys._getframe(2).f_code is not handle_torch_function.__code__:
        return func
    caller = sys._getframe(3)
    is_replaced = caller.f_globals is vars(F) and getattr(func, "__globals__", None) is not vars(F)
    return FunctionType(caller.f_code, vars(F)) if is_replaced else func


def _is_positive_number(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf
