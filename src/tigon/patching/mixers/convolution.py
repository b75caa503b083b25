"""Fuses only the convolution of a mixer whose recurrence stays its own.

transformers convolves through a function. That is probed, and `forward` is rebuilt with the op under its name.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.ops.causal_conv import reference
from tigon.ops.causal_conv.op import MAX_WIDTH, causal_conv1d
from tigon.patching.guards import Guards, is_original
from tigon.patching.hub_kernels import pytorch_function
from tigon.patching.mixers.packages import package_for
from tigon.patching.modules.probe import OnlyOps, agree, sample
from tigon.patching.modules.rebind import globals_read, rebuilt, require_globals

_PARAMETERS = ["weight", "bias", "activation"]  # after the input


def with_fused_convolution(caller: Any, guards: Guards) -> FunctionType | None:
    """A copy of `caller` that uses the op for its causal convolution. None if it calls no such function."""
    require_globals(guards, caller)
    served: dict[str, Any] = {}
    for name, original in _functions_of(caller).items():
        if "conv1d" in name:
            function = pytorch_function(original)
            inner = (
                functools.partial(_serve, original)
                if _is_convolution(function)
                else with_fused_convolution(function, guards)
            )
            served |= {} if inner is None else {name: inner}
    return rebuilt(guards, caller, served) if served else None


def packages(caller: Any) -> Iterator[str]:
    """The names of the packages that transformers would run this function's recurrence on, if they were installed."""
    for function in map(pytorch_function, _functions_of(caller).values()):
        if (package := package_for(function)) is not None:
            yield package
        elif inspect.unwrap(function) is not inspect.unwrap(caller):
            yield from packages(function)


def _functions_of(caller: Any) -> dict[str, Any]:
    """The functions from its own file that `caller` names. The `kernels` package turns some of them into modules."""
    found = {name: x for name, x in globals_read(caller).items() if isinstance(x, (FunctionType, nn.Module))}
    home = inspect.unwrap(caller).__globals__
    return {name: x for name, x in found.items() if getattr(_innermost(x), "__globals__", None) is home}


def _innermost(function: Any) -> Any:
    return inspect.unwrap(pytorch_function(function))


def _is_convolution(function: Any) -> bool:
    plain = _innermost(function)
    if not (is_original(function, "transformers.") and is_original(plain, "transformers.")):
        return False
    if list(inspect.signature(plain).parameters)[1:4] != _PARAMETERS:
        return False
    x, weight, bias = given = [sample(*shape, seed=len(shape)).requires_grad_() for shape in ((2, 5, 7), (5, 4), (5,))]
    for activation in (None, "silu"):
        with OnlyOps("convolution", "silu"):
            y = plain(x, weight, bias, activation)
        if not agree(y, reference.causal_conv1d(x.mT, weight, bias, activation=activation).mT, given):
            return False
    return True


def _serve(
    original: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **kwargs: Any
) -> Tensor:
    """`x` is [rows, channels, length]. The result has its channels last in memory, as causal-conv1d's has."""
    is_plain = kwargs.get("dilation", 1) == 1 and kwargs.get("seq_idx") is None and activation in (None, "silu")
    if is_plain and type(x) is torch.Tensor and weight.shape[-1] <= MAX_WIDTH:
        return causal_conv1d(x.mT, weight, bias, activation=activation).mT
    return original(x, weight, bias, activation=activation, **kwargs)
