"""What ranks tell each other when each holds some of the classes: a few numbers a token.

`groups` names their process groups, one for each axis of the mesh, with commas between. Names, unlike meshes, can
pass through a registered operator.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ClassShard(NamedTuple):
    groups: str
    classes: int  # of all ranks together
    offset: int  # this rank's first class
    widest: int  # the most classes that any rank has


def all_reduce(x: Tensor, how: str, groups: str) -> Tensor:
    c10d = torch.ops._c10d_functional
    for group in groups.split(","):
        x = c10d.wait_tensor(c10d.all_reduce(x.contiguous(), how, group))
    return x


def local_target(target: Tensor, offset: int, classes: int, elsewhere: int) -> Tensor:
    """The targets among this rank's `classes`, with `elsewhere` for another rank's. An ignored one stays -1."""
    index = target - offset
    return index.masked_fill((index < 0) | (index >= classes), elsewhere).masked_fill(target < 0, -1)


def join(sums: Tensor, best: Tensor | None, predicted: Tensor | None, groups: str, offset: int) -> None:
    """Turns the sums and predictions over this rank's classes into those over all. It leaves the targets' logits.

    Every rank's `rest` is without the target, so a confident token keeps its small loss. In float64, the order in
    which the ranks are added does not reach the bits of the result.
    """
    _, shift, rest, logit_sum = sums.double().unbind(1)
    peaks = all_reduce(shift[None] if best is None else torch.stack((shift, best.double())), "max", groups)
    totals = all_reduce(torch.stack((rest * (shift - peaks[0]).exp(), logit_sum)), "sum", groups)
    sums[:, 1:] = torch.cat((peaks[:1], totals)).T
    if best is not None and predicted is not None:
        candidates = (predicted + offset).masked_fill(best < peaks[1], torch.iinfo(torch.int64).max)
        predicted.copy_(all_reduce(candidates, "min", groups))


def join_excess(excess: Tensor, shrink: Tensor, others: Tensor, groups: str) -> tuple[Tensor, Tensor]:
    """The ranks' sum of `(1 + excess) * shrink`, less 1, and their sum of the `others`. All are [any, tokens].

    A `shrink` is 1 on a rank with the largest logit. Those ones are counted apart, so a tiny excess keeps its digits.
    """
    parts = torch.cat((excess * shrink + shrink.frac(), shrink.floor(), others))
    small, ones, others = all_reduce(parts, "sum", groups).split((len(excess), len(excess), len(others)))
    return small + (ones - 1), others


def check_same_target(target: Tensor, groups: str, name: str = "target") -> None:
    """A head that FSDP has sharded looks like one sharded by class, but its ranks each have a batch of their own."""
    places = torch.arange(1, target.numel() + 1, device=target.device)
    digest = ((target.flatten().long() * 2 + 1) * places).sum()
    most, least = all_reduce(torch.stack((digest, -digest)), "max", groups)
    _require(most == -least, name)


def check_same_hidden(hidden: Tensor, groups: str) -> None:
    """The same check where there may be no target. Ranks may differ by roundings, so most of a few channels decide.

    Alternate tokens are subtracted, which takes out what any two batches have in common.
    """
    rows = hidden.detach()[..., :32].flatten(0, -2) if hidden.ndim > 1 else hidden.detach()[None, :32]
    digest = rows[::2].sum(0, dtype=torch.float64) - rows[1::2].sum(0, dtype=torch.float64)
    most, least = all_reduce(torch.stack((digest, -digest)), "max", groups)
    apart = most + least > most.maximum(least) / 4
    _require(2 * apart.sum() <= len(apart), "student_hidden")


def _require(same: Tensor, name: str) -> None:
    message = f"{name} differs between the ranks that share the classes; expected the same tokens on all of them"
    if not same.is_cpu:
        torch._assert_async(same, message)
    elif not same:
        raise ValueError(message)
