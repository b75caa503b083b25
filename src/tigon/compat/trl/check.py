"""Compares a function of TRL's with Tigon's version of it, by their values and gradients on tiny tensors."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
Function = Callable[..., Sequence[Tensor | None]]

_CPU = torch.device("cpu")
_TOKENS, _HIDDEN, _VOCAB, _CHUNK = 6, 16, 48, 32
# Errors, relative to a tensor's largest entry. The logits are exact even where the user allows fp32 matmuls in TF32 or
# bf16, but the matmuls of backward then round to as few as 8 bits.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 2**-6


class Difference(enum.StrEnum):
    RESULTS = "returns other results"
    VALUES = "gives other values"
    GRADIENTS = "gives other gradients"
    FAILS = "fails on a small test"


def head_cases(outputs: tuple[str, ...]) -> Iterator[Arguments]:
    """Arguments of TRL's fused head: its defaults, every option, and the options that take lists of token ids."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (_eighths(generator, *shape) for shape in ((_TOKENS, _HIDDEN), (_VOCAB, _HIDDEN), (_VOCAB,)))
    targets = torch.randint(_VOCAB, (_TOKENS,), generator=generator)
    hidden[:2] = weight[targets[:2]]  # so that some targets are the top token
    support = (targets[:, None] + torch.tensor([7, 0, 20, 33])) % _VOCAB
    support[::2, -1] = -1
    temperature, softcap, logit_scale = 0.7, 5.0, 1.3
    with_options = hidden, weight, bias, targets, temperature, _CHUNK, softcap, logit_scale
    yield hidden, weight, None, targets, 1.0, _CHUNK
    yield *with_options, ("log_probs",)
    yield *with_options, outputs
    yield *with_options, outputs, support, None
    yield *with_options, outputs, None, support[:, 1:]
    yield *with_options, outputs, support, support[:, 1:]
    yield *with_options, outputs, None, None, int(targets.max()) + 1


def logits_cases() -> Iterator[Arguments]:
    """Arguments of TRL's function on logits: its defaults, and every option."""
    generator = torch.Generator().manual_seed(0)
    logits = 4 * _eighths(generator, 2, _TOKENS // 2, _VOCAB)
    index = torch.randint(_VOCAB, logits.shape[:-1], generator=generator)
    yield logits, index
    yield logits, index, 0.7, torch.tensor([[1, 0, 1], [1, 1, 0]])


def divergence_cases() -> Iterator[Arguments]:
    """Arguments of TRL's distillation loss: each divergence at the defaults and with every option, and no token."""
    generator = torch.Generator().manual_seed(0)
    sizes = _HIDDEN, _HIDDEN // 2  # the student's and the teacher's
    hidden = [_eighths(generator, 2, _TOKENS // 2, size) for size in sizes]
    weights = [_eighths(generator, _VOCAB, size) for size in sizes]
    biases = [_eighths(generator, _VOCAB) for _ in sizes]
    mask, logit_scales, softcaps, temperature = torch.tensor([[1, 0, 1], [1, 1, 0]]), (1.3, 0.8), (5.0, 3.0), 0.7
    for beta, items in ((0.0, 7), (0.3, torch.tensor(9)), (1.0, None)):
        yield *hidden, *weights, mask, beta
        yield *hidden, *weights, mask, beta, items, *biases, *logit_scales, *softcaps, temperature
    yield *hidden, *weights, mask, 0.3, None, *biases, *logit_scales, *softcaps, temperature, _VOCAB - 5
    yield *hidden, *weights, 0 * mask, 0.3


def difference(
    theirs: Function, ours: Function, cases: Callable[[], Iterable[Arguments]], device: torch.device
) -> Difference | None:
    """How `theirs` differs from `ours`, or None. It runs on the CPU, or on `device` if it fails there.

    The check runs on a new thread, to escape the caller's autocast, grad mode, default device, tensor modes and
    saved-tensor hooks.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_difference, theirs, ours, cases, device).result()


def _difference(
    theirs: Function, ours: Function, cases: Callable[[], Iterable[Arguments]], device: torch.device
) -> Difference | None:
    # A thread starts on GPU 0, where Triton would load its kernel on every rank.
    with torch.accelerator.device_index(device.index) if device.index is not None else contextlib.nullcontext():
        for place in dict.fromkeys((_CPU, device)):
            try:
                found = [_run(theirs, arguments, place) for arguments in cases()]
            except Exception:
                continue
            for (values, gradients), arguments in zip(found, cases(), strict=True):
                our_values, our_gradients = _run(ours, arguments, _CPU)
                if _layout(values) != _layout(our_values):
                    return Difference.RESULTS
                if not _close(values, our_values, _VALUE_TOLERANCE):
                    return Difference.VALUES
                if not _close(gradients, our_gradients, _GRADIENT_TOLERANCE):
                    return Difference.GRADIENTS
            return None
    return Difference.FAILS


def _run(function: Function, arguments: Arguments, device: torch.device) -> tuple[list[Tensor | None], list[Tensor]]:
    """The results, and the gradients of each one alone, so that a large gradient cannot hide a small one's error."""
    arguments = tuple(_input(x, device) if isinstance(x, Tensor) else x for x in arguments)
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    results = function(*arguments)
    gradients: list[Tensor] = []
    for result in results:
        if result is not None and result.requires_grad:
            upstream = torch.linspace(0.5, 2, result.numel(), dtype=result.dtype, device=device).view(result.shape)
            gradients += torch.autograd.grad(result, inputs, upstream, retain_graph=True, materialize_grads=True)
    return [None if x is None else x.cpu() for x in results], [x.cpu() for x in gradients]


def _input(x: Tensor, device: torch.device) -> Tensor:
    x = x.to(device, copy=True).requires_grad_(x.is_floating_point())
    if import_module("transformers.integrations.deepspeed").is_deepspeed_zero3_enabled():
        # TRL's backward then takes any head for one of ZeRO-3's, and asks whether it is gathered.
        vars(x)["ds_status"] = import_module("deepspeed.runtime.zero.partition_parameters").ZeroParamStatus.AVAILABLE
    return x


def _eighths(generator: torch.Generator, *shape: int) -> Tensor:
    """Random multiples of 1/8 in [-1, 1], which bf16 holds exactly."""
    return torch.randint(-8, 9, shape, generator=generator, dtype=torch.float32) / 8


def _layout(results: Sequence[Tensor | None]) -> list[object]:
    return [None if x is None else (x.shape, x.dtype, x.requires_grad) for x in results]


def _close(theirs: Sequence[Tensor | None], ours: Sequence[Tensor | None], tolerance: float) -> bool:
    pairs = [(x.double(), y.double()) for x, y in zip(theirs, ours, strict=True) if x is not None and y is not None]
    return all((x - y).abs().max() <= tolerance * y.abs().max() for x, y in pairs)
