"""Finds the row of a model's cross entropy that scores each label.

A model shifts, slices, masks and flattens its labels by code of its own, but keeps their order. So the k-th scored
target is the k-th scored label, and the counts tell which labels the model has left out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def align(labels: Tensor, attention_mask: object, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns each label's index in `target` [rows], or `rows` if it has none, and a bool tensor of whether they agree.

    It does not wait for the device.
    """
    labels, is_target = labels.to(target.device), target != ignore_index
    count, is_scored = is_target.sum(), (labels != ignore_index) & (labels >= 0)
    # A causal model scores no first label, and some leave out those that the attention mask hides.
    kept = [torch.arange(length := labels.shape[-1], device=target.device) > 0]
    if isinstance(attention_mask, Tensor) and (mask := attention_mask[..., -length:]).shape == labels.shape:
        kept.append(mask.to(target.device) != 0)
    for is_kept in kept:
        is_scored = is_scored & (is_kept | (is_scored.sum() == count))
    rows = torch.searchsorted(is_target.cumsum(0), is_scored.flatten().cumsum(0)).view(labels.shape)
    rows = rows.where(is_scored, len(target))
    return rows, (is_scored.sum() == count) & ((by_label(target, rows) == labels) | ~is_scored).all()


def by_label(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, with 0 for a label that has no row. The result is no view, or a write would lose FSDP's hook."""
    rows = rows.to(values.device)  # a device map may put the head on another device than its input
    return F.pad(values, (0, 1)).gather(0, rows.flatten()).view(rows.shape).clone()
