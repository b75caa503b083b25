"""Input checks and arithmetic that the loss formulas share."""

import torch
from torch import Tensor

from tigon.runtime.checks import check_floats, check_number, check_shape
from tigon.runtime.precision import widen


def checked_constant(name: str, value: Tensor, like: Tensor, meaning: str) -> Tensor:
    """Checks floats in the shape of `like`, and returns them detached and in at least fp32."""
    check_floats(name, value, like)
    check_shape(name, value, like.shape, meaning)
    return widen(value.detach())


def checked_counts(name: str, value: Tensor, like: Tensor, meaning: str) -> Tensor:
    """Checks a mask, labels or lengths in the shape of `like`. Any dtype is accepted."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; expected {like.device}, where the first argument is")
    check_shape(name, value, like.shape, meaning)
    return value.detach()


def checked_per_token(name: str, value: Tensor, logprobs: Tensor) -> Tensor:
    """Checks one value per sequence or per token, and returns it detached, as [..., 1] or [..., T]."""
    check_floats(name, value, logprobs)
    shaped = value[..., None] if value.ndim < logprobs.ndim else value
    if shaped.shape != logprobs.shape and shaped.shape != (*logprobs.shape[:-1], 1):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; expected {list(logprobs.shape[:-1])} or {list(logprobs.shape)}, "
            "one number a sequence or one a token"
        )
    return widen(shaped.detach())


def checked_scalar(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """Returns a number or one-element tensor as a 0-d tensor that combines with `like` without a device copy."""
    if not isinstance(value, Tensor):
        check_number(name, value)
        return like.new_ones(()) * value  # `new_full` would make a compiler specialise on the value
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}; expected one number")
    if value.device != like.device and not value.is_cpu:
        raise ValueError(f"{name} is on {value.device}; expected {like.device} or the CPU")
    return value.detach().reshape(()).to(like.dtype)


def token_divisor(mask: Tensor, num_items_in_batch: float | Tensor | None, like: Tensor) -> Tensor:
    """Returns what divides a sum over tokens: `num_items_in_batch`, or else this call's count. It is never 0."""
    if num_items_in_batch is None:
        return mask.bool().sum().clamp(min=1)
    if not isinstance(num_items_in_batch, Tensor):
        check_number("num_items_in_batch", num_items_in_batch, least=0)
    items = checked_scalar("num_items_in_batch", num_items_in_batch, like)
    return items.masked_fill(items == 0, 1)  # a process's share of the tokens may be below 1


def mean(x: Tensor) -> Tensor:
    """Returns the mean, or 0 for an empty tensor."""
    return x.mean() if x.numel() else x.sum()


def log1mexp(x: Tensor, floor: float) -> Tensor:
    """Returns log(1 - exp(x)), accurate as x nears 0, and never below log(floor)."""
    return (-torch.expm1(x)).clamp(min=floor).log()


def largest_exponent(x: Tensor) -> float:
    """Returns an exponent whose exponential is still 1000 times below overflow in the dtype of `x`: fp32 or float64."""
    return 700.0 if x.dtype == torch.float64 else 80.0
