"""A training step's loss and gradients in float64, a sequence at a time, with no float64 copy of the whole model."""

import contextlib
import copy
import functools
import gc
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

from tigon.bench.adapting import dense_layers, without_dropout
from tigon.bench.architectures import enable_checkpointing
from tigon.bench.chat import IGNORED, samples_in
from tigon.bench.fla_peer import without_packages
from tigon.bench.judging import Judge
from tigon.testing.call import gradient_name
from tigon.testing.emulation import emulating_fp8
from tigon.testing.perturbation import Float64

LOSS = "the loss"
# Not cuDNN, which would plan for each sample's length, and keep the plans for those that are timed.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def judged_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The first layer's weights, whose gradients have come through all other layers, and those outside the layers."""
    return {
        gradient_name(name): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and (".layers." not in name or ".layers.0." in name)
    }


def judge_for(model: nn.Module, inputs: dict[str, Tensor], autocast: bool, fp8: bool = False) -> Judge:
    """With `fp8`, PyTorch's own error is that of an emulation."""
    exact = by_sequence(model, inputs, wide=True)  # first, since it needs the most memory
    gc.collect()  # its twin
    return Judge(exact, by_sequence(model, inputs, autocast=autocast, fp8=fp8))


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """PEFT adapts the experts by a parametrization, which PyTorch would refuse for widening their weights."""
    unchecked = functools.partial(parametrize.register_parametrization, unsafe=True)
    with Float64(), mock.patch.object(parametrize, "register_parametrization", unchecked):
        yield


def by_sequence(
    model: Any, inputs: dict[str, Tensor], *, wide: bool = False, autocast: bool = False, fp8: bool = False
) -> dict[str, Tensor]:
    """Each sample runs alone, with no padding, and counts by its share of the scored tokens.

    The weights that are not judged stay as they are, and are widened for each operation.
    """
    judged = {
        name: nn.Parameter(x.detach().double() if wide else x.detach()) for name, x in judged_weights(model).items()
    }
    stand_ins = {  # a convolution refuses a narrower bias before it can be widened
        id(x): nn.Parameter(x.detach().double() if wide and x.ndim == 1 else x.detach(), requires_grad=False)
        for x in model.parameters()
    }
    stand_ins |= {id(weight): judged[name] for name, weight in judged_weights(model).items()}
    twin = copy.deepcopy(model, stand_ins | dense_layers(model))
    enable_checkpointing(twin)
    if wide:
        twin.set_experts_implementation("eager")  # the grouped matmul does not take float64
    totals = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in judged.items()}
    totals[LOSS] = torch.zeros((), device=model.device)
    samples = samples_in(inputs)
    scored = [int((sample["labels"][:, 1:] != IGNORED).sum()) for sample in samples]

    def add(sample: dict[str, Tensor], share: float) -> None:
        with sdpa_kernel(_BACKENDS), without_dropout(twin), _in_float64() if wide else contextlib.nullcontext():
            with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
                loss = twin(**sample).loss * share
            gradients = torch.autograd.grad(loss, list(judged.values()))
        for total, part in zip(totals.values(), (*gradients, loss.detach()), strict=True):
            total += part.float()

    in_fp8 = [name for name, _ in twin.named_modules() if fp8 and name.endswith("_proj")]
    with without_packages(twin)(), emulating_fp8(twin, in_fp8):
        for sample, count in zip(samples, scored, strict=True):
            if count:
                add(sample, count / sum(scored))
    return totals
