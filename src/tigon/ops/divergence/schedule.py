"""Runs a divergence on the linear loss's schedules, as a `TileConsumer` that computes both models' scores itself.

Forward always takes whole rows, a chunk of tokens at a time. The plan decides where the gradients are formed:

    ByToken         in forward                                                  4 matmuls
    KeepGradient    in backward, from the scores' gradient that forward kept    4 matmuls
    ByVocabulary    in backward, from both models' recomputed scores            6 matmuls

On sharded heads, a row is this rank's classes. Ranks all-reduce within each chunk, so all plan by the widest shard.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.divergence import plain, stages
from tigon.ops.divergence.objective import UNBOUNDED, Objective, Pair, ScaleAndSoftcap, count_sums, share_softcap
from tigon.ops.linear_loss import engine, plan
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem, RunningSums, no_logits
from tigon.ops.linear_loss.tiles import new_tile, split, tile_in, with_padding
from tigon.runtime.matmuls import multiply, operand_dtype
from tigon.runtime.operator import on_device_of

_PLAIN_LOGITS = 2**23  # logits per chunk in PyTorch code
_PLAIN_CLASSES = 2048  # rows of the head that PyTorch code casts at a time


class Head(NamedTuple):
    """A model's logits are `softcap(logit_scale * (hidden @ weight.T + bias))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None


class KeepGradient(NamedTuple):
    """The plan in which forward keeps the gradient of all scores, for an upstream gradient of 1."""

    chunk: int


Plan = plan.Plan | KeepGradient


class Task(NamedTuple):
    """The inputs of one call: the student as a linear loss's `Problem`, the teacher's head, and the loss."""

    student: Problem
    teacher: Head  # in a `Problem`'s layouts; if its weight is empty, `hidden` holds probabilities
    objective: Objective

    @property
    def extra_bytes(self) -> int:
        """The bytes per token and class of both models' fp32 scores, beyond the schedule's own tile."""
        return 2 * self.student.coefficients.element_size() - self.student.hidden.element_size()

    @property
    def forms_gradients(self) -> bool:
        """Whether forward forms the gradients. It does not depend on the token count."""
        if self.student.hidden.dtype == torch.float16 and self.objective.kind in UNBOUNDED:
            return False  # these gradients have no bound, so fp16 must wait for the caller's loss scale
        return self.student.kernels and plan.longest_chunk(self.student, self.extra_bytes) > 0

    @property
    def plan(self) -> plan.Plan:
        choose = plan.choose_without_keeping if self.forms_gradients else plan.choose_to_recompute
        return choose(self.student, self.extra_bytes)

    @property
    def eager_plan(self) -> Plan:
        """`plan`, or `KeepGradient` for a per-token loss whose gradient fits the budget.

        That is for eager calls only, since a registered operator's outputs cannot depend on the token count. It
        excludes fp16, in which unscaled gradients would underflow.
        """
        student = self.student
        if student.launches_kernels and student.want_weight and not student.summed:
            chunk = (
                0
                if student.hidden.dtype == torch.float16
                else plan.chunk_beside_kept_tile(student.as_widest(), self.extra_bytes)
            )
            return KeepGradient(chunk) if chunk else self.plan
        return self.plan

    @property
    def transforms(self) -> tuple[ScaleAndSoftcap, ScaleAndSoftcap]:
        student, teacher, _ = self
        return ScaleAndSoftcap(student.scale, student.softcap), ScaleAndSoftcap(teacher.logit_scale, teacher.softcap)

    @property
    def sums_in_matmuls(self) -> bool:
        """Whether the matmuls' epilogues sum the softmaxes. It pays only if the first sweep would do nothing else."""
        only_softmaxes = self.objective.kind in ("jsd", "total_variation") and not self.objective.hard
        return only_softmaxes and not self.student.groups and self.student.softcap is self.teacher.softcap is None

    def new_sums(self) -> Tensor:
        fields = count_sums(share_softcap(*self.transforms))
        return self.student.coefficients.new_empty(self.student.target.shape[0], fields)


def forward(task: Task, chosen: Plan) -> tuple[Tensor, Cache]:
    """Returns the `sums`, and a cache: the fp32 gradients if forward forms them, or else any kept tile."""
    consumer = _TileConsumer(task, task.new_sums())
    student, classes = consumer.student, slice(0, len(task.student.weight))
    if isinstance(chosen, plan.ByToken):
        return consumer.sums, engine.forward(student, chosen, _no_sums(student), consumer)
    if isinstance(chosen, KeepGradient):
        tokens, one = len(student.hidden), consumer.sums.new_ones(())
        kept = new_tile(student, tokens, classes)
        with on_device_of(kept):
            for rows in split(0, tokens, chosen.chunk):
                consumer.read(rows, classes, tile := tile_in(kept, 0, tokens, classes)[rows])
                consumer.to_gradient(rows, classes, tile, one)
        return consumer.sums, [kept, None, None]
    widest = student.as_widest()
    chunk = (
        plan.chunk_without_gradients(widest, task.extra_bytes)
        if student.launches_kernels
        else _PLAIN_LOGITS // len(widest.weight)
    )
    with on_device_of(student.hidden):
        for rows in split(0, len(student.hidden), max(chunk, 1)):
            consumer.read(rows, classes, None)
            consumer.pair = None
    return consumer.sums, [None, None, None]


def backward(task: Task, chosen: Plan, sums: Tensor, cache: Cache, upstream: Tensor, overwrite: bool) -> Gradients:
    if isinstance(chosen, KeepGradient):
        from tigon.ops.divergence import kept_gradient

        with on_device_of(sums):
            return kept_gradient.backward(task.student, cache, upstream)
    consumer = _TileConsumer(task, sums)
    cache = cache if isinstance(chosen, plan.ByToken) else no_logits()
    return engine.backward(
        consumer.student, chosen, _no_sums(consumer.student).sums, cache, upstream, overwrite, consumer
    )


class _TileConsumer:
    """Computes both models' scores, and holds them in `pair` from `read` until `to_gradient`."""

    def __init__(self, task: Task, sums: Tensor) -> None:
        student, teacher, self.objective = task
        self.transforms, self.sums_in_matmuls = task.transforms, task.sums_in_matmuls
        self.student = student._replace(computes_scores=False)
        self.teacher = student._replace(  # the two tiles must come from the same code, to have one layout
            hidden=teacher.hidden, weight=teacher.weight, bias=teacher.bias, kernels=student.launches_kernels
        )
        self.sums = sums
        self.pair: Pair | None = None

    def read(self, rows: slice, classes: slice, scores: Tensor | None) -> None:
        given = self._pair(rows, classes, scores, self.sums_in_matmuls), self.objective, classes.stop, self.sums[rows]
        if not self.student.launches_kernels:
            return stages.write_sums(plain, *given, self.student.groups, self.student.offset)
        from tigon.ops.divergence import forward_kernel, stage_kernels

        if self.student.groups:
            return stages.write_sums(stage_kernels, *given, self.student.groups, self.student.offset)
        forward_kernel.write_sums(*given)

    def to_gradient(self, rows: slice | Tensor, classes: slice, scores: Tensor, upstream: Tensor) -> None:
        pair, first_class = self._pair(rows, classes, scores), self.student.offset + classes.start
        self._gradient_module().write_gradient(
            pair, self.objective, self.sums[rows], upstream, first_class, pair.student
        )
        self.pair = None

    def _pair(self, rows: slice | Tensor, classes: slice, tile: Tensor | None, summed: bool = False) -> Pair:
        if self.pair is None:
            of_student, of_teacher = [
                (x.scale, self.objective.temperature) if summed else None for x in self.transforms
            ]
            student, student_low, student_totals = _scores(self.student.rows(rows), classes, tile, of_student)
            if len(self.teacher.weight):
                teacher, teacher_low, teacher_totals = _scores(self.teacher.rows(rows), classes, None, of_teacher)
            else:
                teacher, teacher_low = _logs(self.teacher.hidden[rows, classes], student, self.sums.dtype), None
                teacher_totals = None
            further = student_low, teacher_low, student_totals, teacher_totals
            self.pair = Pair(student, teacher, *self.transforms, self.student.target[rows], *further)
        return self.pair

    def _gradient_module(self) -> ModuleType:
        if not self.student.launches_kernels:
            return plain
        from tigon.ops.divergence import backward_kernel

        return backward_kernel


def _scores(
    problem: Problem, classes: slice, tile: Tensor | None, softmax: tuple[float, float] | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns a head's raw scores, in `tile` if one is given, and the low halves and totals of `write_scores`."""
    tokens, weight = len(problem.hidden), problem.weight[classes]
    bias = None if problem.bias is None else problem.bias[classes]
    if problem.launches_kernels:
        from tigon.ops.divergence.scores_kernel import write_scores

        tile = with_padding(tile_in(new_tile(problem, tokens, classes), 0, tokens, classes) if tile is None else tile)
        low = torch.empty_like(tile) if tile.element_size() == 2 else None
        return tile, low, write_scores(problem.hidden, weight, bias, tile, low, softmax)
    if tile is None:
        hidden = problem.hidden.to(operand_dtype(problem.hidden))
        tile = problem.coefficients.new_empty(tokens, len(weight))
        for block in split(0, len(weight), _PLAIN_CLASSES):
            multiply(hidden, weight[block].to(hidden.dtype).T, tile[:, block])
        tile = tile if bias is None else tile.add_(bias)
    return tile, None, None


def _logs(probabilities: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the logarithms of `probabilities` as a tile of scores, padded to the width of `like`."""
    tile = torch.empty_like(like, dtype=dtype)
    tile[:, : probabilities.shape[1]].copy_(probabilities).log_()
    return tile


def _no_sums(problem: Problem) -> RunningSums:
    """Returns zeros for cross entropy's sums, which the schedules require but raw tiles do not depend on."""
    return RunningSums(torch.zeros_like(problem.coefficients))
