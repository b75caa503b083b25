"""The cases, workloads and peers of the pointwise divergences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.divergence.spec import logit_inputs
from tigon.ops.pointwise_divergence import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED


def distributions(*shape: int, form: str, lacking: float = 0, **options: Any) -> Callable[[Draw], Arguments]:
    """Probabilities or their logs, as the `form` takes them. Both models lack this share of the classes."""

    def build(draw: Draw) -> Arguments:
        given = logit_inputs(*shape, form=form, **options)(draw)
        student, teacher = (given.pop(f"{role}_logits").detach() for role in ("student", "teacher"))
        student = student.softmax(-1) if form == "total_variation" else student.log_softmax(-1)
        teacher = teacher.log_softmax(-1) if form == "kl_of_logs" else teacher.softmax(-1)
        if lacking:
            absent = draw.uniform(*shape) < lacking
            student.masked_fill_(absent, 0 if form == "total_variation" else -torch.inf)
            teacher.masked_fill_(absent, -torch.inf if form == "kl_of_logs" else 0)
        return {"student": student.requires_grad_(), "teacher": teacher, **given}

    return build


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers import LigerKLDIVLoss, LigerTVDLoss

    def call(student: Tensor, teacher: Tensor, form: str, reduction: str, eps: float = 0.0) -> Tensor:
        reduction = "batchmean" if reduction == "mean" else reduction
        if form == "total_variation":
            return LigerTVDLoss(reduction)(student, teacher)
        return LigerKLDIVLoss(eps, reduction=reduction, log_target=form == "kl_of_logs")(student, teacher)

    return call


def _bytes_moved(given: Arguments) -> tuple[int, int]:
    """Backward reads the teacher, or two bits of each sign. Unreduced terms and their upstream gradient are fp32."""
    size, terms = given["student"].nbytes, 4 * given["student"].numel() * (given["reduction"] == "none")
    signs = given["student"].numel() // 4 * (given["form"] == "total_variation")
    return 2 * size + signs + terms, size + (signs or size) + terms


def _workload(name: str, tokens: int, form: str, reduction: str = "mean", **options: Any) -> Workload:
    inputs, by_row = partial(distributions, form=form, reduction=reduction, **options), ("student", "teacher")
    return Workload(f"{{}} x {{}}, {name}", inputs, (tokens, 128256), _bytes_moved, by_row=by_row)


_FP32, _BF16, _FP16 = (torch.float32,), (torch.bfloat16,), (torch.float16,)
_cramped = partial(Case, limits=CRAMPED)

SPECS = (
    Spec(
        op.pointwise_divergence,
        reference.pointwise_divergence,
        cases=(
            Case("total-variation", distributions(3, 7, 211, form="total_variation", masked=0.2), quick=True),
            Case("kl", distributions(9, 150, form="kl", eps=1e-3, lacking=0.1, reduction="sum"), quick=True),
            Case("kl-of-logs", distributions(9, 150, form="kl_of_logs", reduction="none"), dtypes=_BF16, autocast=True),
            *(
                _cramped(
                    f"terms-{form}",
                    distributions(9, 150, form=form, lacking=0.1, masked=0.2, reduction="none"),
                    dtypes=_FP32,
                )
                for form in op.FORMS
            ),
            _cramped("long-rows", distributions(2, 3003, form="kl", spread=0.5), dtypes=_BF16),
            Case("loss-scale", distributions(32, 300, form="kl"), dtypes=_FP16, loss_scale=1024.0),
            *(
                Case(f"model-sized-{form}", distributions(64, 128256, form=form, masked=0.1), large=True)
                for form in op.FORMS
            ),
        ),
        sample=lambda draw, tokens: distributions(tokens, 208, form="kl", eps=1e-4)(draw),
        bad_arguments=(
            ("student", lambda given: given["student"][:, :0]),
            ("teacher", lambda given: given["teacher"][:, 1:]),
            ("teacher", lambda given: given["student"]),
            ("form", lambda _: "jsd"),
            ("mask", lambda given: given["teacher"][1:, 0] > 0),
            ("eps", lambda _: -1.0),
            ("reduction", lambda _: "batchmean"),
        ),
        workloads=(
            _workload("total variation", 8192, "total_variation"),
            _workload("KL", 8192, "kl", eps=1e-10),
            _workload("KL of logs, by class", 4096, "kl_of_logs", "none"),
        ),
        peers={"Liger": _liger},
    ),
)
