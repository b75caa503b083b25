"""Recognises norms: RMS or layer norms, with a gate, groups or a bias, and with each module's own dtypes."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.layer import steps
from tigon.ops.norm.op import Cast, normalize, rms_norm
from tigon.ops.norm.reference import cast_dtypes
from tigon.patching.adapters import is_dense
from tigon.patching.guards import Guards
from tigon.patching.modules import norm_probe
from tigon.patching.modules.dtype_probe import in_fp16
from tigon.patching.modules.memory_order import in_order, order_of
from tigon.patching.modules.norm_probe import Formula, Trial, eps_names
from tigon.patching.modules.probe import FLOATS, describe, parameter_shapes
from tigon.patching.recording.paths import Paths
from tigon.patching.variants import Guarded, Variant, current, state_of
from tigon.runtime.precision import autocast_widens
from tigon.runtime.sharding import any_dtensor


@dataclass(frozen=True)
class Norms(Guarded):
    name: ClassVar[str] = "norms"

    def is_candidate(self, module: nn.Module) -> bool:
        return not module._modules and ("Norm" in type(module).__name__ or bool(eps_names(module)))

    def fingerprint(self, module: nn.Module) -> Hashable:
        return describe(module), tuple(parameter_shapes(module).values())

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        paths, inputs = Paths(module, guards, autocast=True), 1 + norm_probe.is_gated(module)
        paths.explore_forward(base, *[3] * inputs)
        with torch.enable_grad():
            formula, trials = norm_probe.find_formula(module), norm_probe.run_in_all_dtypes(module)
            keeps = norm_probe.keeps_order(module)
        eps = float(getattr(paths.root, formula.eps) if isinstance(formula.eps, str) else formula.eps)
        rows: list[tuple[Any, ...]] = [(*trial.dtypes, trial.y.dtype, trial.rounding(formula)) for trial in trials]
        rows += [in_fp16(row) for row in rows]
        is_rms = (
            formula.is_simple and not formula.centred and formula.bias_name is None and isinstance(formula.eps, str)
        )
        casts: tuple[Cast, ...] = ("late", "early") if is_rms else ()
        cast = next((cast for cast in casts if all(_casts_as(trial, formula, cast) for trial in trials)), None)
        found = Norm(dataclasses.replace(formula, eps=eps), cast, {row[:4]: row[4:] for row in rows}, keeps)
        return Variant(found.run, found=found)


@dataclass(frozen=True, eq=False)
class Norm:
    """A recognised norm module."""

    formula: Formula
    cast: Cast | None  # if the module is `rms_norm` with this option, in every dtype and under autocast
    table: dict[Any, Any]  # else from a call's `Dtypes` to a form's dtype and rounding. Other calls are not served.
    keeps_order: bool

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        formula: Any = self.formula
        if kwargs or len(args) != (1 if formula.join == "none" else 2):
            return None
        weight, bias = _parameter(module, formula.weight_name), _parameter(module, formula.bias_name)
        x, y = args[0], None
        if self.cast is None:
            y = self._normalize(x, args[1] if len(args) == 2 else None, weight, bias)
        elif (type(x) is Tensor or any_dtensor(x)) and x.dtype in FLOATS:
            alike = is_dense(weight) if type(x) is Tensor else any_dtensor(weight)
            if weight is None or (alike and weight.shape == x.shape[-1:]):
                weight = steps.as_saved(weight, formula.offset)
                y = rms_norm(x, weight, eps=formula.eps, offset=formula.offset, cast=self.cast)
        if y is None:
            return None
        return in_order(y, order_of(x)) if self.keeps_order and not x.is_contiguous() else y.contiguous()

    def _normalize(self, x: Any, gate: Any, weight: Any, bias: Any) -> Tensor | None:
        formula, shape = self.formula, self.formula.shape
        if type(x) is not Tensor or x.is_nested or x.ndim == 0 or (shape and x.shape[-len(shape) :] != shape):
            return None
        if not (_fits(gate, x.shape, x) and _fits(weight, shape, x) and _fits(bias, shape, x)):
            return None
        autocast = torch.get_autocast_dtype(x.device.type) if autocast_widens(x) else None
        dtypes = self.table.get((x.dtype, _dtype(gate), _dtype(weight), autocast))
        if dtypes is None or (bias is not None and bias.dtype != _dtype(weight)):
            return None
        form, weight = formula.form(float(formula.eps), *dtypes), steps.as_saved(weight, formula.offset)
        if shape is None or len(shape) == 1:
            return normalize(x, gate, weight, bias, form)
        flat: Any = [None if t is None else t.flatten(-len(shape)) for t in (x, gate, weight, bias)]
        return normalize(flat[0], flat[1], flat[2], flat[3], form).view(x.shape)

    def step(self) -> steps.Norm | None:
        """This norm as a step of a layer plan, or None if it cannot be one."""
        formula = self.formula
        if not formula.is_simple or (formula.shape and not formula.weight_name and self.cast is None):
            return None
        table = tuple((x, weight, autocast, *dtypes) for (x, _, weight, autocast), dtypes in self.table.items())
        has_weight, has_bias = formula.weight_name is not None, formula.bias_name is not None
        return steps.Norm(float(formula.eps), formula.offset, self.cast or table, formula.centred, has_weight, has_bias)


def is_centred(module: nn.Module) -> bool | None:
    """Whether a fused norm is a layer norm. None for any other module."""
    found = current(module, state).found if (state := state_of(module, "norms")) else None
    return None if found is None else found.formula.centred


def _casts_as(trial: Trial, formula: Formula, cast: Cast) -> bool:
    return trial.rounds_as(formula, *cast_dtypes(trial.x.dtype, trial.parameters.get(formula.weight_name), cast))


def _parameter(module: Any, name: str | None) -> Any:
    if name is None:
        return None
    found = module._parameters.get(name)  # several times quicker than `nn.Module.__getattr__`
    return getattr(module, name) if found is None else found


def _fits(value: Any, shape: object, x: Tensor) -> bool:
    return value is None or (is_dense(value) and value.shape == shape and value.device == x.device)


def _dtype(value: Tensor | None) -> torch.dtype | None:
    return None if value is None else value.dtype
