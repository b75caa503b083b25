"""LoRA on a stack of experts' weights, which is never added to them.

    (W + scale * B @ A) @ x = W @ x + B @ low,  with  low = scale * A @ x

So a choice needs only its `low`, of the adapter's rank, and `B @ low` is a few more steps of the matmul with `W`.
Backward is the same with the factors exchanged: `d_low = scale * B.T @ d_y`, and `d_x = W.T @ d_y + A.T @ d_low`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.runtime.precision import without_autocast

RANK_STEP = 16  # the shortest sum that a matrix instruction takes


class LoRA(NamedTuple):
    """Expert e's weight counts as `weight[e] + scale * b[e] @ a[e]`."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float


def lora_of(name: str, a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
    if a is not None and b is not None:
        return LoRA(a, b, float(scale))
    if a is not None or b is not None:
        missing, given = ("a", "b") if a is None else ("b", "a")
        raise ValueError(f"{name}_{missing} is None; expected a tensor, since {name}_{given} is given")
    return None


def joined(adapters: Sequence[LoRA]) -> LoRA | None:
    """Returns one adapter that equals the sum of these, by concatenating their ranks."""
    if len(adapters) < 2:
        return adapters[0] if adapters else None
    a, b, scales = zip(*adapters, strict=True)
    if any(scale != scales[0] for scale in scales):
        a, scales = tuple(each.a * each.scale for each in adapters), (1.0,)
    with without_autocast(a[0]):
        return LoRA(torch.cat(a, 1), torch.cat(b, 2), scales[0])


def for_kernels(adapter: LoRA | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """Returns `a` and `b.mT` as contiguous [experts, padded rank, size], so that one kernel serves both."""
    if adapter is None:
        return None, None
    padding = -adapter.a.shape[1] % RANK_STEP
    a, b = (x.to(dtype) for x in (adapter.a, adapter.b.mT))
    if padding:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, 0, 0, padding))
    return a.contiguous(), b.contiguous()
