"""Liger's total variation and KL on the kernels: their memory, and what they must not read."""

import math

import pytest
import torch

from tigon.compat.liger import losses
from tigon.demo.memory import peak_bytes
from tigon.ops.pointwise_divergence import reference
from tigon.ops.pointwise_divergence.op import pointwise_divergence
from tigon.ops.pointwise_divergence.spec import distributions
from tigon.ops.spec import Draw
from tigon.runtime import runs
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate


@pytest.mark.parametrize(
    "loss",
    [
        losses.LigerTVDLoss(),
        losses.LigerTVDLoss("none"),
        losses.LigerKLDIVLoss(reduction="batchmean"),
        losses.LigerKLDIVLoss(reduction="none"),
        losses.LigerKLDIVLoss(reduction="none", log_target=True),
    ],
    ids=["tvd", "tvd-terms", "kl", "kl-terms", "kl-of-logs-terms"],
)
def test_only_the_result_and_the_gradient_are_of_the_inputs_size(loss, device, monkeypatch):
    if device.type == "cpu":  # nothing is computed, and the allocations are real
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *args, **kwargs: None)
    student, teacher = torch.ones(2, 64, 32000, dtype=torch.bfloat16, device=device).unbind()
    student.requires_grad_()
    resident = 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device)
    peak = peak_bytes(torch.nn.Linear(1, 1, device=device), lambda: loss(student, teacher).sum().backward()) - resident
    signs = student.numel() // 4 if isinstance(loss, losses.LigerTVDLoss) else 0
    assert student.nbytes <= peak - signs < student.nbytes * (3.1 if loss.reduction == "none" else 1.1)


@pytest.mark.parametrize("classes", [3, 21])
def test_total_variation_keeps_two_bits_a_class_and_neither_input(classes, device):
    student, teacher = Draw(torch.float32, device).integers(2, 5, classes, below=3).float().div(4).unbind()  # with ties
    found = pointwise_divergence(student.requires_grad_(), teacher, form="total_variation", reduction="none")
    assert sum(x.nbytes for x in found.grad_fn.saved_tensors if x is not None) == 5 * 2 * math.ceil(classes / 8)
    assert torch.equal(torch.autograd.grad(found.sum(), student)[0], (student - teacher).sign() / 2)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("kernels", [True, False])
def test_an_ignored_token_may_hold_anything(kernels, reduction, device):
    device = device if kernels else torch.device("cpu")
    p = torch.tensor([[0.25, 0.75], [math.nan, math.inf]], device=device, requires_grad=True)
    q, labels = torch.tensor([[0.5, 0.5], [0.0, math.nan]], device=device), torch.tensor([7, -100], device=device)
    with kernels_on_cpu(kernels):
        found = losses.liger_tvd(p, q, labels, reduction)
        (gradient,) = torch.autograd.grad(found, p, 1 / (found != 0))
    assert found.sum() == 0.25 and gradient.tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize(("form", "reduction"), [("total_variation", "none"), ("kl", "mean")])
def test_shifted_sequences_are_read_where_they_lie(form, reduction, device, monkeypatch):
    monkeypatch.setattr(runs, "_WORTH_A_LAUNCH", 0)
    given = distributions(3, 5, 20, form=form, masked=0.3, reduction=reduction)(Draw(torch.float32, device))
    given |= {name: given[name][:, :-1] for name in ("student", "teacher", "mask")}
    assert_accurate(pointwise_divergence, reference.pointwise_divergence, **given)
