"""PyTorch's FlashAttention kernels, through the private operators that take bounds, grouped heads and windows."""

import torch
from torch import Tensor

from tigon.runtime.device import limits

_HALVES = (torch.bfloat16, torch.float16)
_BUILT = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip


def serves(q: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, softcap: float | None) -> bool:
    """Whether flash takes this call from the Triton kernels. The answer ignores strides and the grad mode."""
    if not (q.is_cuda and _BUILT) or (device := limits(q.device)).beats_flash:
        return False
    widest = 256 if device.shared_memory > 99 * 1024 else 192  # on sm86 and sm89, backward lacks some wider forms
    width = q.shape[2]
    return (
        sinks is None
        and softcap is None
        and q.dtype in _HALVES
        and width == v.shape[2] <= widest
        and 0 < q.numel() < 2**31
        and max(cu_seqlens.shape[0] - 1, q.shape[1]) <= device.max_grid_height
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    bounds, options = _arguments(q, cu_seqlens, max_seqlen, causal, scale, window)
    flash = torch.ops.aten._flash_attention_forward.default
    out, lse, *_ = flash(*map(_aligned, (q, k, v)), *bounds, 0.0, causal, False, **options)
    return out.contiguous(), lse


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, out: Tensor, lse: Tensor,
    max_seqlen: int, causal: bool, scale: float, window: int | None,
) -> list[Tensor]:  # fmt: skip
    bounds, options = _arguments(q, cu_seqlens, max_seqlen, causal, scale, window)
    seed = q.new_empty(2, dtype=torch.uint64)  # only dropout reads it
    flash = torch.ops.aten._flash_attention_backward.default
    found = flash(*map(_aligned, (d_out, q, k, v, out)), lse.contiguous(), *bounds, 0.0, causal, seed, seed, **options)
    return [x.contiguous() for x in found]


def _arguments(
    q: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool, scale: float, window: int | None
) -> tuple[tuple[Tensor, Tensor, int, int], dict[str, float]]:
    """The sequence bounds and the keyword options, as both flash operators take them."""
    # A longest sequence of 1 would select a form for decoding, which allows no empty sequence.
    cu_seqlens, longest = cu_seqlens.contiguous(), max(min(max_seqlen, q.shape[0]), 2)
    options = {"scale": scale}
    if window is not None and window < longest:
        options |= {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
    return (cu_seqlens, cu_seqlens, longest, longest), options


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy that is aligned to 16 bytes. The flash kernels need that, and do not check it."""
    token_stride, head_stride, channel_stride = x.stride()
    if channel_stride == 1 and (token_stride | head_stride) % 8 == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
