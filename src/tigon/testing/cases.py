"""Applies the accuracy rule to the cases in an op's spec."""

import torch

from tigon.ops.spec import Case, Draw, Spec
from tigon.runtime.device import force_limits
from tigon.testing.accuracy import Yardstick
from tigon.testing.verdict import Result


class TooLarge(Exception):
    """The device cannot hold the reference's runs, which says nothing about the op."""


def dtype_name(dtype: torch.dtype) -> str:
    """The name that `tigon verify` shows and takes, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def check_case(spec: Spec, case: Case, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Result:
    """Runs the op on one of its cases, and judges its outputs and gradients against the reference's."""
    try:
        arguments = case.build(Draw(dtype, device, seed))
        with torch.autocast(device.type, dtype, enabled=case.autocast and dtype != torch.float32):
            reference = case.reference or spec.reference
            yardstick = Yardstick(reference, (), arguments, seed=seed, loss_scale=case.loss_scale)
    except torch.OutOfMemoryError as error:
        raise TooLarge(f"the reference ran out of memory on {spec.name}, {case.name}") from error
    with force_limits(**case.limits):
        return yardstick.check(spec.op)
