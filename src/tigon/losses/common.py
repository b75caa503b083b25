"""What the formulas share: checked inputs, and arithmetic that stays finite."""

import torch
from torch import Tensor

from tigon.runtime.checks import check_floats, check_number, check_shape
from tigon.runtime.precision import widen


def checked_constant(name: str, value: Tensor, like: Tensor, meaning: str) -> Tensor:
    """Floats in the shape of `like`, widened, that take no gradient."""
    check_floats(name, value, like)
    check_shape(name, value, like.shape, meaning)
    return widen(value.detach())


def checked_counts(name: str, value: Tensor, like: Tensor, meaning: str) -> Tensor:
    """A mask, labels or lengths in the shape of `like`. Callers hold these in any dtype."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; expected {like.device}, where the first argument is")
    check_shape(name, value, like.shape, meaning)
    return value.detach()


def checked_per_token(name: str, value: Tensor, logprobs: Tensor) -> Tensor:
    """One number a sequence or one a token, as [..., 1] or [..., T]."""
    check_floats(name, value, logprobs)
    shaped = value[..., None] if value.ndim < logprobs.ndim else value
    if shaped.shape != logprobs.shape and shaped.shape != (*logprobs.shape[:-1], 1):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; expected {list(logprobs.shape[:-1])} or {list(logprobs.shape)}, "
            "one number a sequence or one a token"
        )
    return widen(shaped.detach())


def checked_scalar(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """A number, or a tensor that holds one, as a tensor with no axes that can meet `like` without a copy."""
    if not isinstance(value, Tensor):
        check_number(name, value)
        return like.new_ones(()) * value  # `new_full` would make a compiler specialise on the value
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected one number")
    if value.device != like.device and not value.is_cpu:
        raise ValueError(f"{name} is on {value.device}; expected {like.device} or the CPU")
    return value.detach().reshape(()).to(like.dtype)


def token_divisor(mask: Tensor, num_items_in_batch: float | Tensor | None, like: Tensor) -> Tensor:
    """What divides a sum over tokens: `num_items_in_batch`, or else this call's count. It is never 0."""
    if num_items_in_batch is None:
        return mask.bool().sum().clamp(min=1)
    if not isinstance(num_items_in_batch, Tensor):
        check_number("num_items_in_batch", num_items_in_batch, least=0)
    items = checked_scalar("num_items_in_batch", num_items_in_batch, like)
    return items.masked_fill(items == 0, 1)  # a process's share of the tokens may be below 1


def mean(x: Tensor) -> Tensor:
    """0 where there is nothing to average."""
    return x.mean() if x.numel() else x.sum()


def log1mexp(x: Tensor, floor: float) -> Tensor:
    """log(1 - exp(x)), which keeps its digits as x nears 0, and stops at log(floor)."""
    return (-torch.expm1(x)).clamp(min=floor).log()


def largest_exponent(x: Tensor) -> float:
    """One whose exponential leaves room for a factor of 1000 in the dtype of `x`, which is fp32 or float64."""
    return 700.0 if x.dtype == torch.float64 else 80.0
