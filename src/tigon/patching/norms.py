"""Recognises RMS norms: where they keep eps, whether the scale is offset, and when they round."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tigon.ops.norm import reference
from tigon.ops.norm.op import rms_norm
from tigon.patching.probe import (
    FLOATS,
    OnlyOps,
    Unrecognised,
    agree,
    describe,
    run_forward,
    sample,
    settings,
    stand_in,
    takes_one_input,
)

_OPS = "add", "add_", "div", "mean", "mul", "pow", "reciprocal", "rsqrt", "sqrt", "_fused_rms_norm"
_PROBE_EPS = 0.03  # large enough to show in the result, which proves that the module reads it from that attribute
_PRIME_WIDTH = 67  # for a norm that takes any width: no norm over groups of channels can pass for a whole one
_OTHER_ROUNDING = 0.02  # the share of bf16 results that another order of fp32 operations may flip


@dataclass(frozen=True)
class RMSNorm:
    weight_name: str | None
    eps_name: str
    offset: float
    cast: Literal["early", "late"]

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        weight_name, eps_name, offset, cast = self.weight_name, self.eps_name, self.offset, self.cast

        def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
            if len(args) == 1 and not kwargs and type(x := args[0]) is Tensor and x.dtype in FLOATS:
                weight = self._parameters.get(weight_name)  # several times quicker than `nn.Module.__getattr__`
                if weight is None and weight_name:
                    weight = getattr(self, weight_name)
                if weight is None or weight.shape == x.shape[-1:]:
                    return rms_norm(x, weight, eps=getattr(self, eps_name), offset=offset, cast=cast)
            return base.forward(self, *args, **kwargs)

        return {"forward": forward}

    def expected(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return reference.rms_norm(x, weight, eps=_PROBE_EPS, offset=self.offset, cast=self.cast)


fingerprint = describe


def is_candidate(module: nn.Module) -> bool:
    return not module._modules and ("Norm" in type(module).__name__ or bool(_eps_names(module)))


def recognise(module: nn.Module) -> RMSNorm:
    weights = dict(module.named_parameters(recurse=False))
    if not takes_one_input(module):
        raise Unrecognised("it takes more than one input")
    if len(weights) > 1 or any(weight.ndim != 1 for weight in weights.values()):
        raise Unrecognised("it has a bias, or other parameters than one scale per channel")
    if len(eps_names := _eps_names(module)) != 1:
        raise Unrecognised("it does not have exactly one float attribute for eps")

    casts: tuple[Literal["early", "late"], ...] = "late", "early"
    guesses = [RMSNorm(next(iter(weights), None), eps_names[0], *how) for how in itertools.product((0.0, 1.0), casts)]
    for training in (True, False):
        x, weight, y = _run(module, guesses[0], training, torch.float32, torch.float32)
        inputs = [x] if weight is None else [x, weight]
        guesses = [guess for guess in guesses if agree(y, guess.expected(x, weight), inputs)]
        if not guesses:
            raise Unrecognised("its values or gradients are not those of an RMS norm")

    bf16, fp32 = torch.bfloat16, torch.float32
    for dtypes in ((bf16, bf16), (bf16, fp32), (fp32, bf16)):  # the mixed pairs arise under autocast
        x, weight, y = _run(module, guesses[0], True, *dtypes)
        guesses = [guess for guess in guesses if _rounds_alike(y, guess.expected(x, weight))]
        if not guesses:
            raise Unrecognised("it rounds in an order that the kernel does not have")
    return guesses[0]


def _eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in settings(module).items() if "eps" in name and type(value) is float]


def _run(
    module: nn.Module, names: RMSNorm, training: bool, x_dtype: torch.dtype, weight_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    """A made-up input and weight, and the module's result for them."""
    double = stand_in(module, training=training)
    setattr(double, names.eps_name, _PROBE_EPS)
    if names.weight_name is None:
        width, weight = (getattr(module, "normalized_shape", None) or [_PRIME_WIDTH])[-1], None
    else:
        width = len(getattr(module, names.weight_name))
        weight = double._parameters[names.weight_name] = sample(width, seed=1, dtype=weight_dtype).requires_grad_()
    # Rows below, near and far above eps, with a mean that a centring norm would remove.
    scales = torch.tensor([0.01, 1.0, 300.0], dtype=torch.float32).view(3, 1, 1)
    x = ((sample(3, max(2, 512 // width), width, seed=2) + 0.3) * scales).to(x_dtype).requires_grad_()
    return x, weight, run_forward(double, x, OnlyOps(*_OPS))


def _rounds_alike(actual: Tensor, expected: Tensor) -> bool:
    if actual.dtype != expected.dtype:
        return False
    return bool((actual.bfloat16() != expected.bfloat16()).float().mean() <= _OTHER_ROUNDING)
