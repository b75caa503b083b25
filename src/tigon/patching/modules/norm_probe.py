"""Finds the formula of a norm module, and how its result's dtype and rounding follow from those of its tensors."""

import contextlib
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tigon.ops.norm import reference
from tigon.ops.norm.reference import Form
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.dtype_probe import accelerator_autocast
from tigon.patching.modules.memory_order import reversed_in_memory
from tigon.patching.modules.probe import OnlyOps, agree, parameter_shapes, run_forward, sample, settings, stand_in

_OPS = (
    "add", "add_", "div", "mean", "mul", "pow", "reciprocal", "rsqrt", "sigmoid", "silu", "sqrt", "sub", "var",
    "_fused_rms_norm", "native_layer_norm",
)  # fmt: skip
_PROBE_EPS = 0.03  # large enough to show in the result, which proves that the module reads it from that attribute
_USUAL_EPS = 1e-5, 1e-6, 2.0**-23  # for a module that has it in its code; the last is `nn.RMSNorm`'s default
_PRIME_WIDTH = 67  # for a norm that takes any width: no norm over groups of channels can pass for a whole one
_OTHER_ROUNDING = 0.02  # the share of bf16 results that another order of fp32 operations may flip
_MORE_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps  # the relative error of a norm with every step in bf16


@dataclass(frozen=True)
class Formula:
    """What a norm module computes, whatever the dtypes."""

    shape: tuple[int, ...] | None  # of the last axes, which it norms; None for one axis of any size
    groups: int
    weight_name: str | None
    bias_name: str | None
    eps: str | float  # the attribute that holds it, or its value
    offset: float
    centred: bool
    join: str
    activation: str

    @property
    def is_simple(self) -> bool:
        """Whether it norms one whole axis of one input."""
        return self.join == "none" and self.groups == 1 and len(self.shape or [1]) == 1

    def form(self, eps: float, dtype: torch.dtype, rounding: torch.dtype | None) -> Form:
        return Form(eps, dtype, rounding, self.offset, self.centred, self.groups, self.join, self.activation)


class Dtypes(NamedTuple):
    """The dtypes of one call, with None for what is absent."""

    x: torch.dtype
    gate: torch.dtype | None
    parameters: torch.dtype | None
    autocast: torch.dtype | None  # an accelerator's; the CPU's touches none of a norm's operators


class Trial(NamedTuple):
    """One run of a stand-in, with the normed axes flattened."""

    dtypes: Dtypes
    x: Tensor
    gate: Tensor | None
    parameters: dict[str | None, Tensor]
    y: Tensor
    leaves: list[Tensor]
    contiguous: bool  # y was, before it was flattened

    def expected(self, formula: Formula, dtype: torch.dtype, rounding: torch.dtype | None) -> Tensor:
        weight, bias = self.parameters.get(formula.weight_name), self.parameters.get(formula.bias_name)
        eps = _PROBE_EPS if isinstance(formula.eps, str) else formula.eps
        return reference.normalize(self.x, self.gate, weight, bias, formula.form(eps, dtype, rounding))

    def rounds_as(self, formula: Formula, dtype: torch.dtype, rounding: torch.dtype | None) -> bool:
        if dtype != self.y.dtype:
            return False
        flipped = self.y.bfloat16() != self.expected(formula, dtype, rounding).bfloat16()
        return bool(flipped.float().mean() <= _OTHER_ROUNDING)

    def rounding(self, formula: Formula) -> torch.dtype | None:
        """The dtype that the module rounds to before it scales, or None. Rounding at any other step also gives None."""
        for rounding in (None, torch.bfloat16):
            if self.rounds_as(formula, self.y.dtype, rounding):
                return rounding
        exact = self.expected(formula, torch.float32, None)
        if not (self.y - exact).norm() <= _MORE_ROUNDING * exact.norm():
            raise Unrecognised("it computes something else in 16 bits than in 32")
        return None


def eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in settings(module).items() if "eps" in name and type(value) is float]


def find_formula(module: nn.Module) -> Formula:
    """The formula that has the module's values and gradients in fp32, in both modes and for inputs of two ranks."""
    dtypes = next(_all_dtypes(module))
    try:
        trials = [_run(module, dtypes, training, axes) for training, axes in ((True, 2), (False, 1))]
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unrecognised("it does not take an input with its channels last") from error
    except AttributeError as error:
        if error.name in module._buffers:
            raise Unrecognised(f"it reads the buffer {error.name}") from error
        raise
    for formula in _guesses(module, trials[0]):
        if all(_agrees(trial, formula) for trial in trials):
            return formula
    raise Unrecognised("its values or gradients are not those of an RMS norm or a layer norm")


def run_in_all_dtypes(module: nn.Module) -> list[Trial]:
    """A trial for each mix of fp32 and bf16 that the module takes."""
    trials = []
    for dtypes in _all_dtypes(module):
        with torch.no_grad(), contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            trials.append(_run(module, dtypes, training=True, leading_axes=2))
    return trials


def keeps_order(module: nn.Module) -> bool:
    """Whether the result has its input's order in memory. If not, it is contiguous, as that of `F.layer_norm` is."""
    try:
        trial = _run(module, next(_all_dtypes(module)), training=True, leading_axes=2, laid_out=reversed_in_memory)
    except RuntimeError:  # it takes a view of its input
        return False
    return not trial.contiguous


def _all_dtypes(module: nn.Module) -> Iterator[Dtypes]:
    both = torch.float32, torch.bfloat16
    gates, parameters = both if is_gated(module) else (None,), both if parameter_shapes(module) else (None,)
    return itertools.starmap(Dtypes, itertools.product(both, gates, parameters, (None, torch.bfloat16)))


def is_gated(module: nn.Module) -> bool:
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    count = sum(argument.kind <= argument.POSITIONAL_OR_KEYWORD for argument in arguments)
    if count not in (1, 2):
        raise Unrecognised("it takes other arguments than an input and a gate")
    return count == 2


def _normed_shape(module: nn.Module) -> tuple[int, ...] | None:
    shapes = list(parameter_shapes(module).values())
    if len(shapes) > 2 or len(set(shapes)) > 1 or () in shapes:
        raise Unrecognised("it has other parameters than a scale and a bias for each channel")
    shape = shapes[0] if shapes else getattr(module, "normalized_shape", None)
    return None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)


def _guesses(module: nn.Module, trial: Trial) -> Iterator[Formula]:
    shape, groups = _normed_shape(module), 1
    if shape is not None and trial.y.requires_grad:  # the first group is the channels on which channel 0 depends
        (slopes,) = torch.autograd.grad(trial.y[..., 0].sum(), trial.leaves[0], retain_graph=True, allow_unused=True)
        size = 0 if slopes is None else int(slopes.reshape(-1, math.prod(shape)).any(0).sum())
        groups = math.prod(shape) // size if size and math.prod(shape) % size == 0 else 1
    names = list(trial.parameters)
    roles = itertools.permutations(names) if len(names) == 2 else [(names[0] if names else None, None)]
    gatings = [("none", "silu")]
    if trial.gate is not None:
        gatings = list(itertools.product(("gate_after", "gate_before"), ("silu", "sigmoid")))
    epsilons: list[str | float] = [*eps_names(module), *_USUAL_EPS]
    for (weight, bias), eps, offset, centred, gating in itertools.product(
        roles, epsilons, (0.0, 1.0), (False, True), gatings
    ):
        if bias is None or trial.gate is None:  # the kernel's gradient for a gate leaves out the bias
            yield Formula(shape, groups, weight, bias, eps, offset, centred, *gating)


def _agrees(trial: Trial, formula: Formula) -> bool:
    expected = trial.expected(formula, torch.float32, None)
    return torch.allclose(trial.y.float(), expected, rtol=0.01, atol=0.01) and agree(trial.y, expected, trial.leaves)


def _run(
    module: nn.Module,
    dtypes: Dtypes,
    training: bool,
    leading_axes: int,
    laid_out: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> Trial:
    if len(names := eps_names(module)) > 1:
        raise Unrecognised("it has several float attributes for eps")
    double = stand_in(module, training=training)
    vars(double).update(dict.fromkeys(names, _PROBE_EPS))
    normed = _normed_shape(module) or (_PRIME_WIDTH,)
    width = math.prod(normed)
    rows = max(2, 512 // width)
    shape = (3, rows, *normed) if leading_axes == 2 else (3 * rows, *normed)

    def leaf(*size: int, seed: int, dtype: torch.dtype | None) -> Tensor:
        leaves.append(sample(*size, seed=seed, dtype=dtype or torch.float32).requires_grad_())
        return leaves[-1]

    leaves: list[Tensor] = []
    # Rows below, near and far above eps, with a mean. Taken before this scaling, their gradients are all of one size.
    scales = torch.tensor([0.003, 1.0, 300.0], dtype=dtypes.x).repeat_interleave(rows)[:, None]
    x = (leaf(3 * rows, width, seed=1, dtype=dtypes.x) + 0.3) * scales
    gate = None if dtypes.gate is None else leaf(3 * rows, width, seed=2, dtype=dtypes.gate)
    parameters: dict[str | None, Tensor] = {}
    for seed, name in enumerate(parameter_shapes(module), 3):
        parameters[name] = leaf(width, seed=seed, dtype=dtypes.parameters)
        double._parameters[name] = parameters[name].view(normed)
    if gate is not None:
        double.forward = lambda x: type(double).forward(double, x, laid_out(gate.view(shape)))

    with accelerator_autocast() if dtypes.autocast else contextlib.nullcontext():
        y = run_forward(double, laid_out(x.view(shape)), OnlyOps(*_OPS))
    if not isinstance(y, Tensor) or y.shape != shape:
        raise Unrecognised("its result is not a tensor of its input's shape")
    return Trial(dtypes, x, gate, parameters, y.reshape(x.shape), leaves, y.is_contiguous())
