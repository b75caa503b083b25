"""Compares a model's patched training step with its plain one, judging both by a run in a wider dtype.

There is never a second copy of the model. The device holds either its widened weights, or its weights and their
gradients; the wide run's gradients go to the host as they are made.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tigon.patching import PatchReport, explain, patch, unpatch
from tigon.testing.choices import SameChoices
from tigon.testing.emulation import emulating_fp8
from tigon.testing.perturbation import NOISE, Float64

LOSS = "loss"
FACTOR = 3  # the patched step's error may be this many times the plain step's
EMULATED_FACTOR = 1.5  # and in FP8, this many times the emulation's on top, which rounds in the very same way
# A tensor of one element exceeds FACTOR by chance in 1 batch of 5, but only 1 time in 370 over this many together.
BATCHES = 8

Inputs = Mapping[str, Any]


class NoReference(Exception):
    """The model does not train even without the patch."""


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far the loss, or one gradient, lies from the wide run's. These are L2 norms over all batches."""

    size: float = 0.0  # of the wide run's tensor
    plain: float = 0.0
    patched: float = 0.0
    rounding: float = 0.0  # the least error to expect, since the plain step may hit a small tensor by luck
    emulated: float = 0.0  # with FP8: the plain step whose layers round their operands alike

    def __add__(self, other: "Gap") -> "Gap":
        return Gap(*map(math.hypot, dataclasses.astuple(self), dataclasses.astuple(other)))

    @property
    def limit(self) -> float:
        return FACTOR * self.plain + EMULATED_FACTOR * self.emulated + self.rounding

    @property
    def passed(self) -> bool:
        return self.patched <= self.limit

    @property
    def conclusive(self) -> bool:
        """Whether the limit is tight enough that a result of all zeros would fail."""
        return self.limit < self.size


@dataclasses.dataclass(frozen=True)
class Comparison:
    report: PatchReport
    gaps: dict[str, Gap]  # for the loss, and each parameter that has a gradient
    batches: int

    @property
    def failures(self) -> dict[str, Gap]:
        return {name: gap for name, gap in self.gaps.items() if not gap.passed}

    @property
    def conclusive(self) -> bool:
        """Whether the plain step is accurate enough for a pass to mean something."""
        return 2 * sum(gap.conclusive for gap in self.gaps.values()) > len(self.gaps)


def compare_steps(model: nn.Module, draw_batch: Callable[[int], Inputs], fp8: bool = False) -> Comparison:
    """Runs a wide, a plain and a patched step, and returns each tensor's errors.

    `draw_batch(seed)` gives a training call's arguments. Further batches are pooled only while a tensor fails. The
    model is left unpatched, with its own weights and no gradients.
    """
    precision = max(model.parameters(), key=torch.numel).dtype
    gaps: dict[str, Gap] = {}
    for batches in range(1, BATCHES + 1):
        report, found = _compare_once(model, draw_batch(batches - 1), precision, fp8)
        gaps |= {name: gaps.get(name, Gap()) + gap for name, gap in found.items()}
        if all(gap.passed for gap in gaps.values()):
            break
    return Comparison(report, gaps, batches)


def wider_dtype(precision: torch.dtype) -> torch.dtype:
    return torch.float64 if precision == torch.float32 else torch.float32


def _compare_once(
    model: nn.Module, inputs: Inputs, precision: torch.dtype, fp8: bool
) -> tuple[PatchReport, dict[str, Gap]]:
    choices = SameChoices(inputs.get("attention_mask"))
    unpatch(model)
    try:
        exact = _wide_step(model, inputs, choices, wider_dtype(precision))
        plain = _errors(_step(model, inputs, choices), exact)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code, which can fail in any way
        raise NoReference(f"{type(error).__name__}: {error}") from error
    if broken := [name for name, error in plain.items() if not math.isfinite(error)]:
        raise NoReference(f"it gives NaN or infinity, as in {broken[0]}")
    try:
        patch(model, fp8=fp8)
        patched, report = _errors(_step(model, inputs, choices), exact), explain(model)
        # If the call gave up unpadding and started again, it took the recorded choices out of turn. The next will not.
        if choices.padding is not None and not report.fused["unpad"]:
            patched = _errors(_step(model, inputs, choices), exact)
    finally:
        unpatch(model)
    with emulating_fp8(model, report.fused["fp8"]):
        emulated = _errors(_step(model, inputs, choices), exact) if report.fused["fp8"] else {}

    sizes = {name: _norm(x) for name, x in exact.items()}
    least = max(torch.finfo(precision).eps, NOISE)
    gaps = {
        name: Gap(size := sizes.get(name, 0), error, math.inf, least * size, emulated.get(name, 0))
        for name, error in plain.items()
    }
    return report, gaps | {name: dataclasses.replace(gaps.get(name, Gap()), patched=e) for name, e in patched.items()}


def _step(model: nn.Module, inputs: Inputs, choices: SameChoices) -> dict[str, Tensor]:
    """The loss and the gradients, which are taken off the model."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]  # a router may update its bias as it trains
    model.zero_grad()
    try:
        with choices:
            loss = model(**inputs).loss
        loss.backward()
        return {LOSS: loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    finally:
        model.zero_grad()
        for buffer, before in buffers:
            buffer.data = before


def _wide_step(model: nn.Module, inputs: Inputs, choices: SameChoices, dtype: torch.dtype) -> dict[str, Tensor]:
    gradients: dict[str, Tensor] = {}

    def move_to_host(name: str, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad.cpu(), None
        gradients[name] = gradient.add_(gradients[name]) if name in gradients else gradient

    with contextlib.ExitStack() as stack:
        stack.enter_context(_widened(model, dtype))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(move_to_host, name)))
        if dtype == torch.float64:
            stack.enter_context(_GroupedMatmulAsLoop())
            stack.enter_context(Float64())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)  # or a mask filled with float64's least value overflows
        inputs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, dict(inputs))
        return _step(model, inputs, choices) | gradients


@contextlib.contextmanager
def _widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Widens the weights and buffers in place. Each gets its own dtype back after, since models keep some in fp32."""
    floats = [(x, x.dtype) for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
    try:
        for x, own in floats:
            x.data = x.data.to(torch.promote_types(own, dtype))
        yield
    finally:
        for x, own in floats:
            x.data = x.data.to(own)


class _GroupedMatmulAsLoop(TorchFunctionMode):
    """Runs the grouped matmul one group at a time. transformers uses it for experts, and it does not take float64."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._grouped_mm:
            return func(*args, **(kwargs or {}))
        rows, weights = args
        *groups, rest = rows.tensor_split(kwargs["offs"].tolist())
        return torch.cat([*map(torch.mm, groups, weights), rest.new_zeros(len(rest), weights.shape[-1])])


def _errors(results: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: _norm(x - exact[name].to(x.device) if name in exact else x) for name, x in results.items()}


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x))
