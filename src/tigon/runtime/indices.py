"""Checks a caller's indices before a kernel uses them as addresses. On an accelerator it does not synchronise."""

import reprlib

import torch
from torch import Tensor

from tigon.runtime.operator import Operator


def out_of_bounds(classes: int, absent: int, absent_name: str) -> str:
    """The end of the error message for an index that is neither a class nor the `absent` value."""
    return f"is out of bounds; expected a class from 0 to {classes - 1}, or {absent_name} ({absent})"


def _safe_indices(name: str, indices: Tensor, classes: int, absent: int, absent_name: str) -> Tensor:
    """The indices, flattened and clamped, with -1 in place of `absent`. Any other bad index is an error."""
    indices = indices.reshape(-1).long()
    safe = indices.clamp(0, classes - 1)
    ignored = indices == absent
    valid = (safe == indices).logical_or_(ignored)
    complaint = out_of_bounds(classes, absent, absent_name)
    if not indices.is_cpu:
        torch._assert_async(valid.all(), f"{name} {complaint}")
    elif not valid.all():
        raise IndexError(f"{name} {int(indices[~valid][0])} {complaint}")
    return safe.masked_fill_(ignored, -1)


def _fake_safe_indices(name: str, indices: Tensor, classes: int, absent: int, absent_name: str) -> Tensor:
    return indices.new_empty(indices.numel(), dtype=torch.int64)


# An operator, so that no compiler drops the check.
safe_indices = Operator("safe_indices", _safe_indices, _fake_safe_indices)


def _safe_bounds(cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> Tensor:
    """A contiguous int32 copy of `cu_seqlens`. Wrong bounds raise on the CPU, and assert on an accelerator."""
    bounds = cu_seqlens.long()
    lengths, longest = bounds.diff(), min(max_seqlen, tokens)
    expected = f"bounds that start at 0, never fall, and end at the {tokens} tokens"
    if not bounds.is_cpu:
        valid = (lengths.clamp(0, longest) == lengths).all() & (bounds[0] == 0) & (bounds[-1] == tokens)
        torch._assert_async(valid, f"cu_seqlens is wrong; expected {expected}, in steps of at most max_seqlen")
    elif bounds[0] != 0 or bounds[-1] != tokens or (lengths < 0).any():
        raise ValueError(f"cu_seqlens is {reprlib.repr(bounds.tolist())}; expected {expected}")
    elif (lengths > longest).any():
        raise ValueError(f"max_seqlen is {max_seqlen}; expected at least {int(lengths.max())}, the longest sequence")
    return cu_seqlens.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


def _fake_safe_bounds(cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape, dtype=torch.int32)


safe_bounds = Operator("safe_bounds", _safe_bounds, _fake_safe_bounds)
