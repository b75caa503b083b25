"""Turns the caller's targets into in-bounds indices and the loss's coefficients, in one launch instead of twenty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.cross_entropy import objective
from tigon.runtime.indices import out_of_bounds
from tigon.runtime.operator import Operator, Values, on_device_of
from tigon.runtime.replay import replayed


class Targets(NamedTuple):
    indices: Tensor  # [tokens], int64; -1 where ignored
    coefficients: Tensor  # [tokens, 4], as `objective.py` defines them
    scored: Tensor | None = None  # the number of tokens that are not ignored, if the kernel counted them


def prepare(
    target: Tensor, classes: int, ignore_index: int, weight: Tensor | None, reduction: str,
    label_smoothing: float, z_loss: float, dtype: torch.dtype, kernels: bool,
) -> Targets:  # fmt: skip
    """Checks the targets and computes the coefficients. `weight` is contiguous and in `dtype`: fp32 with `kernels`."""
    if kernels:
        options = reduction == "mean", float(label_smoothing), float(z_loss)
        return Targets(*_prepare(target, weight, classes, ignore_index, True, *options))
    indices = objective.class_indices(target, classes, ignore_index)
    return Targets(
        indices, objective.coefficients_for(indices, classes, weight, reduction, label_smoothing, z_loss, dtype)
    )


def class_indices(target: Tensor, classes: int, ignore_index: int, kernels: bool) -> Tensor:
    """Returns the checked targets alone, as int64 [tokens] with -1 where ignored."""
    if kernels:
        return _prepare(target, None, classes, ignore_index, False, False, 0.0, 0.0)[0]
    return objective.class_indices(target, classes, ignore_index)


def _allocate(
    target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, with_coefficients: bool,
    mean: bool, label_smoothing: float, z_loss: float,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    tokens = target.numel()
    coefficients = target.new_empty(tokens, 4, dtype=torch.float32) if with_coefficients else None
    return target.new_empty(tokens, dtype=torch.int64), coefficients, target.new_empty((), dtype=torch.int64)


@replayed
def _launch(
    target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, with_coefficients: bool,
    mean: bool, label_smoothing: float, z_loss: float,
) -> Values:  # fmt: skip
    from tigon.ops.cross_entropy.token_kernels import prepare_targets

    found = _allocate(target, weight, classes, ignore_index, with_coefficients, mean, label_smoothing, z_loss)
    valid = target.new_empty((), dtype=torch.int32)
    with on_device_of(target):
        prepare_targets(target, weight, classes, ignore_index, mean, label_smoothing, z_loss, *found, valid)
    return *found, valid


def _run(target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, *options: Any) -> Values:
    indices, coefficients, count, valid = _launch(target.contiguous(), weight, classes, ignore_index, *options)
    if not target.is_cpu:
        torch._assert_async(valid, f"target {out_of_bounds(classes, ignore_index, 'ignore_index')}")
    elif not valid:
        objective.class_indices(target, classes, ignore_index)  # raises, and names the first one
    return indices, coefficients, count


# A registered operator, so that torch.compile cannot drop the bounds check.
_prepare = Operator("prepare_targets", _run, _allocate)
