"""Launches the LoRA kernels. `plain` has the same functions in PyTorch. No tile depends on the count of tokens."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.linear.lora import kernels
from tigon.runtime.device import limits
from tigon.runtime.operator import on_device_of
from tigon.runtime.sizes import ceil_div


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    waves: int = 0  # programs for each processor, which a sum is split to reach


DOWN, UP = Tile(64, 128, 4, 3, 4), Tile(64, 128, 4, 1)
A_GRADIENT, B_GRADIENT = Tile(64, 128, 4, 3, 4), Tile(64, 256, 4, 3, 1)
# Drawing a mask takes registers, so that only narrower tiles leave a processor enough programs.
MASKED_SUM, MASKED_UP = Tile(64, 64, 4, 4, 6), Tile(64, 64, 4, 1)
MIN_STEPS = 4  # for each split of a sum; with fewer, writing its partial result would cost as much as its loads
_RANKS = 64  # the most ranks that a program holds at a time
_SLOTS = 3  # the adapters that one launch of the packing kernel takes


def pack(pairs: Sequence[tuple[Tensor, Tensor]], a: Tensor, bs: Sequence[Tensor]) -> None:
    (_, rank, inputs), columns = a.shape, limits(a.device).matmul_tile[0]
    slots = [
        (own_a.contiguous(), own_b.contiguous(), a[at], bs[at], len(own_a), len(own_b))
        for at, (own_a, own_b) in enumerate(pairs)
    ]
    grid = ceil_div(max(inputs, *[b.shape[1] for b in bs]), columns), rank // 16
    for start in range(0, len(slots), _SLOTS):
        given = [x for slot in slots[start : start + _SLOTS] for x in slot]
        with on_device_of(a):
            kernels.tigon_lora_pack[grid](*given, *[None] * (6 * _SLOTS - len(given)), inputs, rank, 16, columns)


def down(x: Tensor, a: Tensor, key: Tensor | None, thresholds: tuple[int, ...]) -> Tensor:
    (adapters, rank, width), tokens = a.shape, len(x)
    tile, options = _fitted(DOWN if key is None else MASKED_SUM, a)
    programs = ceil_div(tokens, tile.tokens) * adapters * ceil_div(rank, _RANKS)
    splits, steps = _split(ceil_div(width, tile.columns), programs, tile, x)
    parts = x.new_empty(splits, adapters, tokens, rank, dtype=torch.float32)
    low = a.new_empty(adapters, tokens, rank)
    with on_device_of(x):
        kernels.tigon_lora_down[(programs, splits)](
            x.contiguous(), a, key, parts, tokens, width, steps, thresholds, *_constants(a, tile), **options
        )
        _add_parts(parts, low)
    return low


def up(
    low: Tensor, weights: Tensor, key: Tensor | None, thresholds: tuple[int, ...], scale: float, bias: Tensor | None,
    out: Tensor, add: bool,
) -> None:  # fmt: skip
    (tokens, width), (tile, options) = out.shape, _fitted(UP if key is None else MASKED_UP, weights)
    with on_device_of(out):
        kernels.tigon_lora_up[(ceil_div(tokens, tile.tokens) * ceil_div(width, tile.columns),)](
            low.contiguous(), weights, key, None if bias is None else bias.contiguous(), out, float(scale),
            tokens, width, add, thresholds, *_constants(weights, tile), **options,
        )  # fmt: skip


def mask(x: Tensor, key: Tensor, adapter: int, threshold: int, out: Tensor, add: bool) -> None:
    (tokens, width), (tile, options) = x.shape, _fitted(MASKED_UP, x)
    with on_device_of(x):
        kernels.tigon_lora_mask[(ceil_div(tokens, tile.tokens) * ceil_div(width, tile.columns),)](
            x.contiguous(), key, out, adapter, tokens, width, add, threshold, tile.tokens, tile.columns, **options
        )


def a_gradient(x: Tensor, d_low: Tensor, key: Tensor | None, thresholds: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    (adapters, tokens, rank), width = d_low.shape, x.shape[1]
    d_a = x.new_empty(adapters, rank, width, dtype=dtype)
    tile, options = _fitted(A_GRADIENT if key is None else MASKED_SUM, d_low)
    programs = ceil_div(width, tile.columns) * adapters * ceil_div(rank, _RANKS)
    splits, steps = _split(ceil_div(tokens, tile.tokens), programs, tile, x)
    parts = x.new_empty(splits, *d_a.shape, dtype=torch.float32)
    constants = rank, _precision(d_low), min(rank, _RANKS), tile.tokens, tile.columns
    with on_device_of(x):
        kernels.tigon_lora_a_gradient[(programs, splits)](
            x.contiguous(), d_low, key, parts, tokens, width, steps, thresholds, *constants, **options
        )
        _add_parts(parts, d_a)
    return d_a


def b_gradient(
    d_y: Tensor, low: Tensor, b: Tensor, b_scale: float, low_scale: float, d_b: Tensor, d_low: Tensor
) -> None:
    (tokens, width), (tile, options) = d_y.shape, _fitted(B_GRADIENT, b)
    programs = ceil_div(width, tile.columns)
    splits, steps = _split(ceil_div(tokens, tile.tokens), programs, tile, d_y)
    b_parts = d_y.new_empty(splits, *d_b.shape, dtype=torch.float32)
    low_parts = d_y.new_empty(programs, *d_low.shape, dtype=torch.float32)
    with on_device_of(d_y):
        kernels.tigon_lora_b_gradient[(programs, splits)](
            d_y.contiguous(), low.contiguous(), b, b_parts, low_parts, float(b_scale), float(low_scale),
            tokens, width, d_b.shape[1], steps, len(b), _precision(b), tile.tokens, tile.columns, **options,
        )  # fmt: skip
        _add_parts(low_parts, d_low, b_parts, d_b)


def _add_parts(parts: Tensor, total: Tensor, other_parts: Tensor | None = None, other: Tensor | None = None) -> None:
    """Sums the splits' partial results. Sizes go in 16-byte vectors, so loads are wide and nothing recompiles."""
    block, size = max(limits(total.device).max_block // 64, 16), 0 if other is None else other.numel()
    vector = math.gcd(size, 4)
    kernels.tigon_lora_add_parts[(ceil_div(total.numel(), block) + ceil_div(size, block),)](
        parts, total, len(parts), total.numel() // 4,
        other_parts, other, 0 if other_parts is None else len(other_parts), size // vector, 4, vector, 8, block,
    )  # fmt: skip


def _fitted(tile: Tile, operand: Tensor) -> tuple[Tile, dict[str, Any]]:
    """The tile, shrunk for this device and dtype, and its launch options."""
    device = limits(operand.device)
    tokens, columns = min(tile.tokens, device.matmul_tile[0]), min(tile.columns, device.matmul_tile[1])
    if operand.element_size() == 4:  # an fp32 operand is split in two for its three TF32 matmuls
        columns = max(columns // 2, 32)
    stages = tile.stages if device.buffers_every_stage else min(tile.stages, 2)
    return tile._replace(tokens=tokens, columns=columns), {"num_warps": tile.warps, "num_stages": stages}


def _constants(weights: Tensor, tile: Tile) -> tuple[Any, ...]:
    rank = weights.shape[1]
    return rank, _precision(weights), min(rank, _RANKS), tile.tokens, tile.columns


def _precision(operand: Tensor) -> str:
    """Unlike `matmul_precision` it never picks plain TF32, so a replay need not watch PyTorch's switch."""
    return limits(operand.device).exact_matmul if operand.element_size() == 4 else "ieee"


def _split(blocks: int, programs: int, tile: Tile, like: Tensor) -> tuple[int, int]:
    """Splits a sum over `blocks` among programs. Returns the number of splits, and the blocks in each."""
    splits = max(tile.waves * limits(like.device).processors // programs, 1)
    steps = max(ceil_div(blocks, splits), MIN_STEPS)
    return ceil_div(blocks, steps), steps
