"""The schedule that forms the gradients in backward, a block of classes at a time. It takes any upstream gradient.

Forward keeps what logits it can: first in the weight gradient's buffer, which nothing has written yet, and then in a
buffer within the budget. Backward recomputes the rest, but skips tokens that have no gradient, such as those that a
policy loss clips.
"""

import itertools

import torch
from torch import Tensor

from tigon.ops.linear_loss import folding, kernels, logits_kernel, vocab_parallel, weight_grad_correction
from tigon.ops.linear_loss.ignored_tokens import TokenCounter, start_count
from tigon.ops.linear_loss.matmuls import to_hidden_gradient, to_weight_gradient
from tigon.ops.linear_loss.plan import ByVocabulary, may_drop_tokens, tile_after_dropping
from tigon.ops.linear_loss.problem import Cache, Gradients, HasGradient, Problem, RunningSums
from tigon.ops.linear_loss.tiles import TileConsumer, new_tile, rows_of, split, tile_in
from tigon.runtime.device import limits

# A matmul with fewer outputs cannot fill a device, so cuBLAS may split its sum and round each part.
UNSPLIT_OUTPUTS = 2**23


def forward(problem: Problem, plan: ByVocabulary, running: RunningSums, consumer: TileConsumer | None) -> Cache:
    """Returns the cache `[d_weight's buffer, kept block, *Folding]`. The first two may be None, and the rest absent."""
    tokens = problem.hidden.shape[0]
    d_weight = _new_weight_gradient(problem) if plan.borrowed else None
    blocks, kept = _borrowed_blocks(problem, plan, d_weight), None
    parts = [logits_kernel.compute_logits(problem, running, *block) for block in blocks]
    if blocks:  # before more is allocated, so that starting again does not raise the peak
        running.wait_for_count()
    if plan.kept.stop > plan.kept.start:
        kept = new_tile(problem, tokens, plan.kept)
        blocks.append(_kept_block(problem, plan, kept))
        parts.append(logits_kernel.compute_logits(problem, running, *blocks[-1]))
    if consumer is not None:
        for block, tile in blocks:
            consumer.read(slice(0, tokens), block, tile)
    if plan.kept.stop < problem.weight.shape[0]:
        _sum_unkept_classes(problem, plan.kept.stop, running, consumer)
    running.wait_for_count()
    vocab_parallel.join(problem, running)
    if not (problem.folded and blocks):
        return [d_weight, kept]
    folded = folding.start(problem, running.sums)
    for (block, tile), tile_sums in zip(blocks, parts, strict=True):
        folding.finish_tile(running.sums, folded, block.start, tile, tile_sums)
    return [d_weight, kept, *folded]


def _sum_unkept_classes(
    problem: Problem, first_class: int, running: RunningSums, consumer: TileConsumer | None
) -> None:
    """Adds the classes whose logits are not kept. Without a consumer nothing is stored, so launches can be wide."""
    tile_tokens, tile_classes = limits(problem.hidden.device).logit_tile
    chunks = split(0, problem.hidden.shape[0], tile_tokens)
    blocks = split(first_class, problem.weight.shape[0], tile_classes * (16 if consumer is None else 1))
    buffer = None if consumer is None else new_tile(problem, chunks[0].stop, blocks[0])
    for rows, classes in itertools.product(chunks, blocks):
        tile = None if buffer is None else tile_in(buffer, 0, rows.stop - rows.start, classes)
        logits_kernel.compute_logits(problem.rows(rows), running.rows(rows), classes, tile)
        if consumer is not None and tile is not None:
            consumer.read(rows, classes, tile)


def backward(
    problem: Problem,
    plan: ByVocabulary,
    sums: Tensor,
    cache: Cache,
    upstream: Tensor,
    consumer: TileConsumer | None,
    has_gradient: HasGradient | None,
) -> Gradients:
    counter = _count(has_gradient(upstream)) if has_gradient is not None and may_drop_tokens(problem, plan) else None
    d_weight, kept = cache[:2]
    fields = [field for field in cache[2:] if field is not None]
    folded = folding.Folding(*fields) if fields else folding.start(problem, sums) if problem.folded else None
    cache.clear()
    if d_weight is None and problem.want_weight:
        d_weight = _new_weight_gradient(problem)
    gradients = _GradientSums(problem, sums, upstream, d_weight, folded, consumer)
    for block, tile in _borrowed_blocks(problem, plan, d_weight):
        gradients.use_kept(block, tile)
    if kept is not None:
        gradients.use_kept(*_kept_block(problem, plan, kept))
        del kept
    if (
        counter is not None and counter.should_drop()
    ):  # the device works on the kept blocks while the host waits for the count
        gradients.keep_only(counter.kept_positions())
        plan = plan._replace(tile=tile_after_dropping(gradients.problem, plan))
    gradients.recompute(plan)
    return gradients.finish()


def _count(has_gradient: Tensor) -> TokenCounter | None:
    """Counts the tokens with a gradient. The first always counts, so that a matmul still writes all of `d_weight`."""
    has_gradient[:1].fill_(True)
    return start_count(has_gradient.int() - 1)


class _GradientSums:
    """Accumulates the three gradients, tile by tile."""

    def __init__(
        self,
        problem: Problem,
        sums: Tensor,
        upstream: Tensor,
        d_weight: Tensor | None,
        folded: folding.Folding | None,
        consumer: TileConsumer | None,
    ) -> None:
        hidden = problem.hidden
        self.problem, self.sums, self.d_weight = problem, sums, d_weight
        self.upstream = upstream.expand(hidden.shape[0])
        self.d_hidden = torch.empty_like(hidden, dtype=torch.float32) if problem.want_hidden else None
        self.d_bias = sums.new_zeros(problem.weight.shape[0]) if problem.want_bias else None
        self.tokens = hidden.shape[0]
        self.positions: Tensor | None = None  # of the tokens that are left, once any are dropped
        self.folding, self.consumer = folded, consumer
        if self.folding is not None:
            self.folding.factor.mul_(self.upstream)
        self._prepare_hidden()

    def _prepare_hidden(self) -> None:
        self.scaled_hidden = self.trained_hidden = hidden = self.problem.trained_hidden()
        if self.folding is not None and self.problem.want_weight:
            self.scaled_hidden = kernels.scale_rows(hidden, self.folding.factor, torch.empty_like(hidden))

    def keep_only(self, positions: Tensor) -> None:
        """Continues with these tokens alone. All others must have a zero gradient."""
        del self.scaled_hidden, self.trained_hidden
        self.d_hidden = None if self.d_hidden is None else self.d_hidden[positions]
        self.positions, self.problem = positions, self.problem.rows(positions)
        self.sums, self.upstream = self.sums[positions], self.upstream[positions]
        self.folding = None if self.folding is None else folding.Folding(*[field[positions] for field in self.folding])
        self._prepare_hidden()

    def use_kept(self, classes: slice, tile: Tensor) -> None:
        if not self.problem.folded:
            self._to_gradient(slice(0, tile.shape[0]), classes, tile)
        weight_sum = self._weight_sum(classes, pieces=1)
        self._add(slice(0, tile.shape[0]), classes, tile, weight_sum)
        self._round(classes, weight_sum)

    def recompute(self, plan: ByVocabulary) -> None:
        blocks = split(plan.kept.stop, self.problem.weight.shape[0], plan.tile[1])
        if not blocks:
            return
        chunks = split(0, self.sums.shape[0], plan.tile[0])
        buffer = new_tile(self.problem, chunks[0].stop, blocks[0])
        for classes in blocks:
            weight_sum = self._weight_sum(classes, len(chunks))
            for rows in chunks:
                part, sums = self.problem.rows(rows), self.sums[rows]
                tile = tile_in(buffer, 0, sums.shape[0], classes)
                if part.computes_scores:
                    parts = logits_kernel.compute_logits(part, RunningSums(sums), classes, tile, merge=False)
                if self.folding is None:
                    self._to_gradient(rows, classes, tile)
                else:
                    folding.finish_tile(sums, self.folding.rows(rows), classes.start, tile, parts)
                self._add(rows, classes, tile, weight_sum)
            self._round(classes, weight_sum)
            del weight_sum

    def finish(self) -> Gradients:
        hidden, d_hidden = self.problem.hidden, self.d_hidden
        if self.d_weight is not None and self.folding is not None:
            weight_grad_correction.correct_heavy_terms(self.trained_hidden, self.folding, self.d_weight)
        if d_hidden is not None and self.folding is not None and self.problem.groups:
            d_hidden.mul_(self.folding.factor[:, None])
        elif d_hidden is not None and self.folding is not None:
            has_spare = self.problem.want_weight and self.problem.frozen is None
            out = self.scaled_hidden if has_spare else torch.empty_like(hidden)
            d_hidden = kernels.scale_rows(d_hidden, self.folding.factor, out)
        if d_hidden is not None:
            self.d_hidden = d_hidden = d_hidden.to(self.problem.d_hidden_dtype)  # which frees the fp32 sum
            if self.positions is not None:
                d_hidden = d_hidden.new_zeros(self.tokens, d_hidden.shape[1]).index_copy_(0, self.positions, d_hidden)
        return d_hidden, self.d_weight, self.d_bias

    def _to_gradient(self, rows: slice, classes: slice, tile: Tensor) -> None:
        if self.consumer is None:
            kernels.scores_to_gradient(self.problem.rows(rows), self.sums[rows], self.upstream[rows], classes, tile)
        else:
            tokens = rows if self.positions is None else self.positions[rows]
            self.consumer.to_gradient(tokens, classes, tile, self.upstream[rows])

    def _add(self, rows: slice, classes: slice, tile: Tensor, weight_sum: Tensor | None) -> None:
        if self.d_hidden is not None:
            for head, columns in self.problem.head_parts(rows_of(self.d_hidden, rows)):
                to_hidden_gradient(tile, rows_of(head, classes), columns, add=classes.start > 0)
        if weight_sum is not None:
            to_weight_gradient(tile, rows_of(self.scaled_hidden, rows), weight_sum, add=rows.start > 0)
            if self.folding is not None:
                hidden, folded = rows_of(self.trained_hidden, rows), self.folding.rows(rows)
                weight_grad_correction.correct_light_terms(
                    hidden, rows_of(self.sums, rows), folded, classes.start, tile, weight_sum
                )
        if self.d_bias is not None:
            factor = None if self.folding is None else self.folding.factor[rows]
            kernels.add_column_sums(tile, factor, self.d_bias[classes])

    def _weight_sum(self, classes: slice, pieces: int) -> Tensor | None:
        """Returns where to sum a block's weight gradient so that it is rounded once: in place, or an fp32 buffer."""
        if self.d_weight is None:
            return None
        rows = rows_of(self.d_weight, classes)
        one_matmul = pieces == 1 and rows.numel() >= UNSPLIT_OUTPUTS
        return rows if one_matmul or rows.dtype == torch.float32 else torch.empty_like(rows, dtype=torch.float32)

    def _round(self, classes: slice, weight_sum: Tensor | None) -> None:
        if self.d_weight is not None and weight_sum is not None and weight_sum.dtype != self.d_weight.dtype:
            self.d_weight[classes] = weight_sum


def _new_weight_gradient(problem: Problem) -> Tensor:
    return problem.weight.new_empty(problem.weight.shape, dtype=problem.weight_dtype)


def _borrowed_blocks(problem: Problem, plan: ByVocabulary, d_weight: Tensor | None) -> list[tuple[slice, Tensor]]:
    if d_weight is None:
        return []
    room = d_weight.view(-1).view(problem.hidden.dtype)
    return [(classes, tile_in(room, offset, problem.hidden.shape[0], classes)) for classes, offset in plan.borrowed]


def _kept_block(problem: Problem, plan: ByVocabulary, kept: Tensor) -> tuple[slice, Tensor]:
    return plan.kept, tile_in(kept, 0, problem.hidden.shape[0], plan.kept)
