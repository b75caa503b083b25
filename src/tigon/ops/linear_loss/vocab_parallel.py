"""The extra steps for a vocabulary-parallel head, of which this rank holds some rows, or none.

Every rank runs the usual schedule on its own rows. The ranks all-reduce three things: the targets' logits, which shift
the first matmul's exponentials; the sums, before any gradient is formed; and the hidden states' gradient.
"""

from torch import Tensor

from tigon.ops.cross_entropy import collectives
from tigon.ops.linear_loss.plan import ByToken, Plan
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem, RunningSums, no_logits
from tigon.ops.linear_loss.tiles import split


def for_shard(problem: Problem, shard: collectives.ClassShard) -> Problem:
    """Marks a problem as this rank's shard. It comes with the local rows of the head, but all class weights."""
    weight, own = problem.class_weight, slice(shard.offset, shard.offset + problem.weight.shape[0])
    weight = None if weight is None else weight[own].clone()  # a view might not be aligned
    return problem._replace(class_weight=weight, groups=shard.groups, offset=shard.offset, widest=shard.widest)


def for_schedule(problem: Problem) -> Problem:
    """Returns the problem with its targets counted from this rank's first class.

    A target on another rank must match no class here. For folded tiles it becomes -1, since they recognise an ignored
    token by its coefficients. For raw tiles -1 means ignored, so it becomes one past the last class, which is safe
    because they never use a target as an address.
    """
    return _localised(problem, -1 if problem.kernels and problem.folded else problem.weight.shape[0])


def for_start(problem: Problem) -> Problem:
    """Returns the problem for the kernel that computes target logits, to which other ranks' targets look ignored."""
    return _localised(problem, -1)


def share_start(problem: Problem, sums: Tensor) -> Tensor:
    """Gives all ranks each token's initial sums, from the rank that has its target, or the first if it is ignored."""
    index = problem.target.clamp(min=0) - problem.offset
    elsewhere = (index < 0) | (index >= problem.weight.shape[0])
    return collectives.all_reduce(sums.masked_fill_(elsewhere[:, None], 0), "sum", problem.groups)


def join(problem: Problem, running: RunningSums) -> None:
    """All-reduces the running sums. A schedule calls this once it has added all local classes for these tokens."""
    if problem.groups and problem.computes_scores:  # otherwise the tile consumer all-reduces its own sums
        collectives.join(*running[:3], problem.groups, problem.offset)


def join_plain(problem: Problem, running: RunningSums) -> None:
    """`join` for `plain.py`, which leaves a target's logit at 0 on the ranks that do not have its class."""
    if problem.groups:
        running.sums[:, 0] = collectives.all_reduce(running.sums[:, 0], "sum", problem.groups)
        join(problem, running)


def forward_without_classes(problem: Problem, plan: Plan, running: RunningSums) -> Cache:
    """The forward of a rank with an empty shard. It only takes part in the other ranks' all-reduces."""
    running.wait_for_count()
    tokens, by_token = problem.hidden.shape[0], isinstance(plan, ByToken)
    for rows in split(0, tokens, plan.chunk if isinstance(plan, ByToken) else tokens):
        join(problem, running.rows(rows))
    return list(problem.new_gradient_sums()) if by_token else no_logits()  # shaped as on other ranks; never read


def all_reduce_gradients(
    problem: Problem, d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None
) -> Gradients:
    """Sums `d_hidden` over the ranks in fp32, and rounds once, since the ranks' terms largely cancel."""
    if d_hidden is not None:
        d_hidden = collectives.all_reduce(d_hidden, "sum", problem.groups).to(problem.hidden.dtype)
    return d_hidden, d_weight, d_bias


def _localised(problem: Problem, elsewhere: int) -> Problem:
    if not problem.groups:
        return problem
    return problem._replace(
        target=collectives.local_target(problem.target, problem.offset, problem.weight.shape[0], elsewhere)
    )
