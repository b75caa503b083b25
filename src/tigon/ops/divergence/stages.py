"""Computes a row's `sums` in two stages, with an all-reduce after each if the classes are sharded.

A stage reduces this rank's classes to a few numbers per token. `plain.py` and `stage_kernels.py` implement both:

    totals    both softmaxes' denominators, the hard loss's sums, and the cosine's sums
    terms     given the denominators over all classes, sums that do not cancel and that add up over the ranks
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.cross_entropy import collectives
from tigon.ops.divergence import exact
from tigon.ops.divergence.objective import SUMS, Objective, Pair
from tigon.ops.divergence.reference import LEAST_SQUARE


class Totals(NamedTuple):
    """The first stage's results, each [tokens]. A field that the objective does not need may hold anything."""

    s_shift: Tensor  # the largest logit
    t_shift: Tensor
    s_top: Tensor  # the largest raw score
    t_top: Tensor
    s_excess: Tensor  # the sum of exp((logit - shift) / temperature), less 1
    t_excess: Tensor
    rest: Tensor  # the sum of exp(s - s_shift), but for the target
    at_target: Tensor  # the student's logit, or 0 if the target is another rank's
    s_square: Tensor
    t_square: Tensor
    product: Tensor


class Terms(NamedTuple):
    """The second stage's results, each [tokens]. A class's "term" is the part of its gradient that `mean` averages."""

    mass: Tensor  # the sum of q - p, which is 0 but for rounding
    value: Tensor  # the divergence; for the cosine, its `squared_distance`
    mean: Tensor  # as in `objective.py`
    of_top: Tensor  # the term of the student's top class; `at_sure` is this times (1 - its q), minus `of_others`
    of_others: Tensor  # the sum of q * term over the other classes


def write_sums(
    stages: ModuleType, pair: Pair, objective: Objective, classes: int, sums: Tensor, groups: str, first_class: int
) -> None:
    """Writes `sums`, using the `totals` and `terms` of the module `stages`.

    `pair` holds this rank's `classes`, from `first_class` on. If `groups` is empty, those are all the classes.
    """
    value, mean, s_shift, s_log_total, t_shift, offset, own, rest, sure_logit, at_sure = sums.zero_().T[:SUMS]
    if groups:
        pair = pair._replace(target=collectives.local_target(pair.target, first_class, classes, elsewhere=classes))
    totals: Totals = stages.totals(pair, objective, classes)
    totals = _join(totals, objective.temperature, groups) if groups else totals
    s_shift[:], own[:], rest[:] = totals.s_shift, totals.at_target - totals.s_shift, totals.rest

    def terms(only_mass: bool = False) -> Terms:
        found = stages.terms(pair, objective, classes, sums, only_mass)
        if not groups:
            return found
        return Terms(*collectives.all_reduce(torch.stack(found).double(), "sum", groups).to(sums.dtype))

    if objective.kind == "cosine":
        s_square, t_square = totals.s_square + LEAST_SQUARE, totals.t_square + LEAST_SQUARE
        offset[:] = (s_square / t_square).sqrt()  # the ratio of the lengths, for this stage only
        value[:] = exact.cosine_distance(s_square, t_square, totals.product, terms().value)
        mean[:], offset[:] = totals.product / s_square, offset / s_square
    else:
        s_log_total[:], t_shift[:] = totals.s_excess.log1p(), totals.t_shift
        offset[:] = s_log_total - totals.t_excess.log1p()
        if pair.shared_softcap:
            sums[:, SUMS], sums[:, SUMS + 1] = totals.s_top, totals.t_top
        offset += terms(only_mass=True).mass  # q and p have equal mass, so any that is left is the offset's error
        found = terms()
        value[:], mean[:] = found.value, found.mean.masked_fill(found.value.isnan(), torch.nan)
        sure_logit[:] = s_shift.where(totals.s_excess < 0.5, torch.inf)
        at_sure[:] = found.of_top * (totals.s_excess / (1 + totals.s_excess)) - found.of_others
    if not objective.hard:
        sums[:, 6:8] = 0
    sums.masked_fill_(pair.target[:, None] < 0, 0)


def _join(totals: Totals, temperature: float, groups: str) -> Totals:
    """Combines the ranks' `Totals`, in float64."""
    largest, excess, others = torch.stack(totals).double().split((4, 2, 5))
    peaks = collectives.all_reduce(largest, "max", groups)
    steps = largest[:2] - peaks[:2]
    others[0] *= steps[0].exp()
    excess, others = collectives.join_excess(excess, (steps / temperature).exp(), others, groups)
    return Totals(*torch.cat((peaks, excess, others)).to(totals.rest.dtype))
