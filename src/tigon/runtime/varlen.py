"""How kernels address packed sequences of varying length: which block a program takes, and where a head starts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.replay import is_aligned

UNIT = tl.constexpr(8)  # strides are passed in units of this many elements, which are 16 bytes or more
_MAX_TOKEN_STRIDE = 2**23  # offsets inside a tile have 32 bits


def with_strides(x: Tensor) -> tuple[Tensor, int, int]:
    """`x` of [tokens, heads, width], copied only if misaligned, and its first two strides in `UNIT`s."""
    (token_stride, head_stride, channel_stride), unit = x.stride(), UNIT.value
    is_dense = channel_stride == 1 and (token_stride | head_stride) % unit == 0
    if is_dense and token_stride <= _MAX_TOKEN_STRIDE and is_aligned(x):
        return x, token_stride // unit, head_stride // unit
    return x.clone(memory_format=torch.contiguous_format), x.shape[1] * x.shape[2] // unit, x.shape[2] // unit


@triton.jit
def find_block(
    slot, cu_seqlens, tokens, sequences, search_steps,
    BLOCK: tl.constexpr, ROUNDS: tl.constexpr, FROM_END: tl.constexpr,
):  # fmt: skip
    """Maps a program's slot to a block of tokens. Returns its sequence's start and length, and its offset there.

    The host never reads the bounds, so the grid has spare slots. Those get an offset of `length`.

    In each of the ROUNDS, sequence s has the slots from `cu_seqlens[s] // (BLOCK * ROUNDS) + s` on. That leaves room
    for any lengths, and needs no running sum. A round takes its share of every sequence's blocks, so that under a
    causal mask the longest blocks of all sequences start first, and short ones fill the end of the launch.
    """
    slots = tokens // (BLOCK * ROUNDS) + sequences
    turn, slot = slot // slots, slot % slots
    low, high = slot * 0, slot * 0 + sequences
    for _ in range(search_steps):
        middle = low + (high - low) // 2
        reached = tl.load(cu_seqlens + middle) // (BLOCK * ROUNDS) + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    # Whatever the bounds hold, the sequence lies inside the tensors.
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + low), 0), tokens)
    length = tl.minimum(tl.maximum(tl.load(cu_seqlens + low + 1), start), tokens) - start
    blocks = tl.cdiv(length, BLOCK)
    share, within = tl.cdiv(blocks, ROUNDS), slot - start // (BLOCK * ROUNDS) - low
    block = turn * share + within
    exists = (within >= 0) & (within < share) & (block < blocks)
    if FROM_END:
        block = blocks - 1 - block
    return start, length, tl.where(exists, block * BLOCK, length)


@triton.jit
def head_at(x, token_stride, head_stride, token, head):
    """A pointer to a head's channels at a token. Strides come in `UNIT`s, so the compiler knows their alignment."""
    return x + (token.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride) * UNIT
