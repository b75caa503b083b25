"""Sorts the tokens' choices by expert, on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tigon.runtime.operator import Operator


class Routes(NamedTuple):
    """The sorted choices. A choice's row is its index in the sorted order, and its slot that in the caller's ids."""

    slots: Tensor  # [choices]: each row's slot
    tokens: Tensor  # [choices]: each row's token
    bounds: Tensor  # [experts + 1]: expert e has the rows from bounds[e] to bounds[e + 1]; other ranks' come first


def _route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the fields of `Routes`, for `ids` of [tokens, top k] with -1 for another rank's expert."""
    keys = torch.int16 if experts < 2**15 else torch.int32  # a radix sort takes a pass for each byte
    ordered, slots = ids.flatten().to(keys).sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(experts + 1, dtype=keys, device=ids.device), out_int32=True)
    slots = slots.int()
    return slots, slots // max(ids.shape[1], 1), bounds


def _fake_route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = ids.new_empty(ids.numel(), dtype=torch.int32)
    return slots, torch.empty_like(slots), slots.new_empty(experts + 1)


route = Operator("moe_route", _route, _fake_route)
