"""The all-reduces of a vocabulary-parallel loss, in which each rank holds some of the classes.

They move only a few numbers per token. `groups` is a comma-separated list of process group names, one for each mesh
axis that shards the classes. Names can pass through a registered operator, and meshes cannot.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ClassShard(NamedTuple):
    """This rank's part of a vocabulary that is sharded across ranks."""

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
    """Returns targets as indices into this rank's classes: `elsewhere` for another rank's, and -1 if ignored."""
    index = target - offset
    return index.masked_fill((index < 0) | (index >= classes), elsewhere).masked_fill(target < 0, -1)


def join(sums: Tensor, best: Tensor | None, predicted: Tensor | None, groups: str, offset: int) -> None:
    """Turns this rank's `sums` and `predicted` into those over all classes, in place. Target logits stay as they are.

    Each rank's `rest` leaves out the target, so a confident token keeps its small loss. The sum is in float64, so the
    order in which the ranks are added does not change the fp32 result.
    """
    _, shift, rest, logit_sum = sums.double().unbind(1)
    peaks = all_reduce(shift[None] if best is None else torch.stack((shift, best.double())), "max", groups)
    totals = all_reduce(torch.stack((rest * (shift - peaks[0]).exp(), logit_sum)), "sum", groups)
    sums[:, 1:] = torch.cat((peaks[:1], totals)).T
    if best is not None and predicted is not None:
        candidates = (predicted + offset).masked_fill(best < peaks[1], torch.iinfo(torch.int64).max)
        predicted.copy_(all_reduce(candidates, "min", groups))


def join_excess(excess: Tensor, shrink: Tensor, others: Tensor, groups: str) -> tuple[Tensor, Tensor]:
    """Returns `sum((1 + excess) * shrink) - 1` and `sum(others)` over the ranks. All are [fields, tokens].

    `shrink` rescales a rank's terms to the global maximum, so it is 1 on the rank that has it. Those ones are summed
    separately, so that a tiny excess is not rounded away.
    """
    parts = torch.cat((excess * shrink + shrink.frac(), shrink.floor(), others))
    small, ones, others = all_reduce(parts, "sum", groups).split((len(excess), len(excess), len(others)))
    return small + (ones - 1), others


def check_same_target(target: Tensor, groups: str, name: str = "target") -> None:
    """Raises unless the ranks in `groups` have the same targets.

    An FSDP-sharded head looks like a vocabulary-parallel one, but each of its ranks has a different batch.
    """
    places = torch.arange(1, target.numel() + 1, device=target.device)
    digest = ((target.flatten().long() * 2 + 1) * places).sum()
    most, least = all_reduce(torch.stack((digest, -digest)), "max", groups)
    _require(most == -least, name)


def check_same_hidden(hidden: Tensor, groups: str) -> None:
    """Raises unless the ranks have about the same hidden states. It serves losses that may have no target.

    Ranks may differ by rounding, so a majority of the first 32 channels decides. The checksum subtracts odd tokens from
    even ones, which removes the mean that any two batches have in common.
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
