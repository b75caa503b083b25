"""Argument checks. Each error names the argument, its value and what is expected."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tigon.runtime.device import limits

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class MissingDtype(TypeError):
    """The device lacks a dtype that the call needs, such as FP8."""


def check_floats(name: str, value: Tensor, beside: Tensor | None = None, min_axes: int = 0) -> None:
    """Checks that `value` is a floating-point tensor with enough axes, on the device of `beside`."""
    _check_tensor(name, value, beside, _FLOATS)
    if value.ndim < min_axes:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {min_axes} or more axes")


def check_one_float(name: str, value: Tensor, beside: Tensor) -> None:
    check_floats(name, value, beside)
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected one element")


def check_integers(name: str, value: Tensor, beside: Tensor) -> None:
    _check_tensor(name, value, beside, _INTEGERS)


def check_cu_seqlens(cu_seqlens: Tensor, beside: Tensor) -> None:
    """Checks the dtype, device and shape. `indices.safe_bounds` checks the values."""
    check_integers("cu_seqlens", cu_seqlens, beside)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}; expected [sequences + 1]")


def check_shape(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(shape)}, {meaning}")


def check_dtype(name: str, value: Tensor, dtype: torch.dtype, meaning: str) -> None:
    if value.dtype != dtype:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {dtype}, {meaning}")


def check_device_has(name: str, dtype: torch.dtype, device: torch.device) -> None:
    """Checks that the kernels can take this dtype on this device. Vendors differ only in their 8-bit floats."""
    if dtype.itemsize == 1 and dtype.is_floating_point and dtype != (own := limits(device).fp8):
        expected = f"expected {own}, its 8-bit float" if own else "it has no 8-bit float, so use bfloat16 or float16"
        raise MissingDtype(f"{name} has dtype {dtype}, which {device} lacks; {expected}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {list(choices)}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def check_number(name: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
    """Checks that `value` is a finite Python number from `least` to `most`."""
    _check_python_number(name, value)
    if not (least <= value <= most and -math.inf < value < math.inf):
        raise ValueError(f"{name} is {value}; expected a finite number from {least} to {most}")


def check_positive(name: str, value: float) -> None:
    _check_python_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number above 0")


def check_integer(name: str, value: int) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an int")


def check_axis(name: str, value: int, x: Tensor) -> int:
    """Returns the axis, counted from the front. As in PyTorch, a tensor with no axes counts as having one."""
    check_integer(name, value)
    axes = max(x.ndim, 1)
    if not -axes <= value < axes:
        raise ValueError(f"{name} is {value}; expected an axis of x, which has {x.ndim}")
    return value % axes


def check_divisor(name: str, value: int, size: int, meaning: str) -> None:
    check_integer(name, value)
    if value < 1 or size % value != 0:
        raise ValueError(f"{name} is {value}; expected a positive divisor of {size}, {meaning}")


def _check_python_number(name: str, value: float) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected a Python number")


def _check_tensor(name: str, value: Tensor, beside: Tensor | None, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {list(dtypes)}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}; expected {beside.device}, where the first argument is")
