"""The engine's steps for a head of which this rank holds some rows, or none.

Every rank runs the usual schedule on its own rows. The ranks meet three times: for the targets' logits, which shift
the first matmul's exponentials; for the sums, before any gradient is formed; and for the hidden states' gradient.
"""

from torch import Tensor

from tigon.ops.cross_entropy import collectives
from tigon.ops.linear_loss.plan import ByToken, Plan
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem, RunningSums, no_logits
from tigon.ops.linear_loss.tiles import split


def for_shard(problem: Problem, shard: collectives.ClassShard) -> Problem:
    """Takes one that has this rank's rows of the head, but every class's weight."""
    weight, own = problem.class_weight, slice(shard.offset, shard.offset + problem.weight.shape[0])
    weight = None if weight is None else weight[own].clone()  # a view might not be aligned
    return problem._replace(class_weight=weight, groups=shard.groups, offset=shard.offset, widest=shard.widest)


def for_schedule(problem: Problem) -> Problem:
    """With the targets counted from this rank's first class.

    Another rank's target must match no class here, and must not be taken for an address or for an ignored one. Folded
    tiles know an ignored token by its coefficients alone. Raw ones use no target as an address.
    """
    return _localised(problem, -1 if problem.kernels and problem.folded else problem.weight.shape[0])


def for_start(problem: Problem) -> Problem:
    return _localised(problem, -1)


def share_start(problem: Problem, sums: Tensor) -> Tensor:
    """Each token's first sums, from the rank that has its target. The first rank answers for the ignored."""
    index = problem.target.clamp(min=0) - problem.offset
    elsewhere = (index < 0) | (index >= problem.weight.shape[0])
    return collectives.all_reduce(sums.masked_fill_(elsewhere[:, None], 0), "sum", problem.groups)


def join(problem: Problem, running: RunningSums) -> None:
    """A schedule calls this when it has projected all its classes for these tokens."""
    if problem.groups and problem.computes_scores:  # or else a tile consumer has the sums, and joins them itself
        collectives.join(*running[:3], problem.groups, problem.offset)


def join_plain(problem: Problem, running: RunningSums) -> None:
    """PyTorch code finds a target's logit on its way, and leaves 0 where it is another rank's."""
    if problem.groups:
        running.sums[:, 0] = collectives.all_reduce(running.sums[:, 0], "sum", problem.groups)
        join(problem, running)


def forward_without_classes(problem: Problem, plan: Plan, running: RunningSums) -> Cache:
    """The forward of a rank with no class: it only meets the others, as often as they meet."""
    running.wait_for_count()
    tokens, by_token = problem.hidden.shape[0], isinstance(plan, ByToken)
    for rows in split(0, tokens, plan.chunk if isinstance(plan, ByToken) else tokens):
        join(problem, running.rows(rows))
    return list(problem.new_gradient_sums()) if by_token else no_logits()  # as theirs are, but never read


def all_reduce_gradients(
    problem: Problem, d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None
) -> Gradients:
    """The target's term and its competitors' cancel across ranks, so the parts are added in fp32 and rounded once."""
    if d_hidden is not None:
        d_hidden = collectives.all_reduce(d_hidden, "sum", problem.groups).to(problem.hidden.dtype)
    return d_hidden, d_weight, d_bias


def _localised(problem: Problem, elsewhere: int) -> Problem:
    if not problem.groups:
        return problem
    return problem._replace(
        target=collectives.local_target(problem.target, problem.offset, problem.weight.shape[0], elsewhere)
    )
