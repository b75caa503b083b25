"""Dropout's masks, as a function of a key, so that backward draws them again and none is stored.

Philox-4x32 (Salmon et al., 2011) turns the counter (4 g + t, token, adapter, 0) into four words. Half e of word j is
for column 32 g + 8 j + 2 t + e: those are the eight that one thread holds in a tensor core's tile, so no bits change
threads. An input is dropped if its 16 bits are below the adapter's threshold.
"""

import torch
from torch import Tensor

from tigon.runtime.sizes import ceil_div

ROUNDS = 7  # the fewest that pass BigCrush
LEVELS = 2**16  # a rate is rounded to a multiple of 1 / LEVELS, and what is kept is scaled for that rate
_WORD = 2**32 - 1
MULTIPLIERS, INCREMENTS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def new_keys(like: Tensor, count: int) -> Tensor:
    """Draws keys from that device's generator, so seeds, checkpoints and CUDA graphs treat them as any draw."""
    return like.new_empty(count, dtype=torch.int64).random_()


def threshold_of(rate: float) -> int:
    return min(round(rate * LEVELS), LEVELS - 1)


def keep_scale(threshold: int) -> float:
    return LEVELS / (LEVELS - threshold)


def kept(key: Tensor, adapter: int, threshold: int, tokens: int, width: int) -> Tensor:
    """The mask of the inputs that this adapter keeps, as bool [tokens, width]."""
    counter, token = (torch.arange(count, device=key.device) for count in (4 * ceil_div(width, 32), tokens))
    words = philox(key, counter, token[:, None], torch.full_like(key, adapter), torch.zeros_like(key))
    by_word = torch.stack([word.unflatten(1, (-1, 4)) for word in words], 2)  # [tokens, g, j, t]
    return torch.stack([by_word & (LEVELS - 1), by_word >> 16], -1).flatten(1)[:, :width] >= threshold


def dropout(x: Tensor, key: Tensor, adapter: int, threshold: int) -> Tensor:
    """`x` with zeros where this adapter drops it. What is kept is not rescaled."""
    return x * kept(key, adapter, threshold, x.shape[:-1].numel(), x.shape[-1]).view(x.shape) if threshold else x


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """The four random words for these counters, each in an int64. A product may wrap, which leaves its bits right."""
    k0, k1 = key & _WORD, key >> 32 & _WORD
    for _ in range(ROUNDS):
        p0, p2 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (p2 >> 32 ^ c1 ^ k0) & _WORD, p2, (p0 >> 32 ^ c3 ^ k1) & _WORD, p0
        k0, k1 = k0 + INCREMENTS[0], k1 + INCREMENTS[1]
    return [x & _WORD for x in (c0, c1, c2, c3)]
