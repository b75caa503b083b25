"""Asks PyTorch what surrounds this call: a compiler, a dispatch mode, hooks on saved tensors, or a backward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_plain_types: set[type] = set()  # argument types seen so far that have no `__torch_dispatch__` of their own


def is_traced(*args: object) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass has to see this call."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if _plain_types.issuperset(map(type, args)):
        return False
    if any(isinstance(x, Tensor) and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in args):
        return True
    _plain_types.update(map(type, args))
    return False


def is_symbolic() -> bool:
    """Whether a tracer's or a fake mode is active, under which the host must not read values."""
    return any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def run_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def keeps_graph() -> bool:
    """In backward: whether `retain_graph` is set, so that the saved tensors must not be overwritten."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saving_hooks() -> Any:
    """The active saved-tensor hooks, as under checkpointing or offloading, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def inside_autograd_function() -> bool:
    """Whether this runs inside the forward of an `autograd.Function`, where a lazy tensor would lose its gradient.

    Such a forward turns forward-mode AD off, which `no_grad` does not.
    """
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
