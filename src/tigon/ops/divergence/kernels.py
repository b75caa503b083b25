"""The bodies of the two operators on materialised logits, which launch a kernel per evenly strided run of rows."""

from torch import Tensor

from tigon.ops.divergence.backward_kernel import write_gradient
from tigon.ops.divergence.forward_kernel import write_sums
from tigon.ops.divergence.objective import Objective, Pair, ScaleAndSoftcap
from tigon.runtime.runs import in_runs


def forward(student: Tensor, teacher: Tensor, target: Tensor, softcap: float | None, *rest) -> None:
    *fields, losses, sums = rest
    objective, transform = Objective(*fields), ScaleAndSoftcap(1.0, softcap)
    if target.numel():
        for rows, (of_student, of_teacher) in in_runs(student, teacher):
            pair = Pair(of_student, of_teacher, transform, transform, target[rows])
            write_sums(pair, objective, student.shape[-1], sums[rows])
    losses.copy_(objective.losses(sums))


def backward(
    upstream: Tensor, student: Tensor, teacher: Tensor, target: Tensor, sums: Tensor, softcap: float | None, *rest
) -> None:
    (*fields, gradient), transform = rest, ScaleAndSoftcap(1.0, softcap)
    if target.numel():
        for rows, (of_student, of_teacher, into) in in_runs(student, teacher, gradient):
            pair = Pair(of_student, of_teacher, transform, transform, target[rows])
            write_gradient(pair, Objective(*fields), sums[rows], upstream[rows], 0, into)
