"""Embedding kernels.

Backward sorts the tokens by id, so that each row's terms form one run. The sorted order is cut into chunks of one
size, whatever the runs are, so a frequent id costs no more than a rare one. A run inside one chunk goes straight to its
row. One that crosses chunks leaves an fp32 sum in each, and a second kernel adds those in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.sizes import ceil_div, row_tile, warps_for
from tigon.runtime.triton_utils import load_tile, span, tile_positions


def tile_settings(width: int, elements: int, device: Limits) -> tuple[int, int, int]:
    """Returns the rows, columns and warps of a tile of about `elements`, enough to hide the latency of its ids."""
    rows, columns = row_tile(width, min(elements, device.max_block), min(1024, device.max_block))
    return rows, columns, warps_for(min(rows * columns, 1024), 8, device)


def chunk_settings(width: int, device: Limits) -> tuple[int, int, int, int]:
    """Returns the tokens per chunk, the partial sums that are added at a time, and a program's columns and warps."""
    _, columns = row_tile(width, 1, min(1024, device.max_block))
    chunk = min(32, device.max_block // 16)
    return chunk, max(chunk // 4, 2), columns, warps_for(columns, 8, device)


def forward(ids: Tensor, weight: Tensor, padding: int, y: Tensor) -> None:
    (rows, width), tokens = weight.shape, ids.numel()
    if ids.is_cpu and len(wrong := ids[(ids < 0) | (ids.long() >= rows)]):
        raise IndexError(f"id {int(wrong[0])} is out of bounds; expected a row from 0 to {rows - 1}")
    if y.numel() == 0:
        return
    tile_rows, columns, warps = tile_settings(width, 2048, limits(y.device))
    tigon_embedding_forward[(ceil_div(tokens, tile_rows) * ceil_div(width, columns),)](
        ids.contiguous(), weight, *weight.stride(), y, tokens, rows, width, tile_rows, columns,
        num_warps=warps, sanitize_overflow=False,
    )  # fmt: skip


def backward(d_y: Tensor, ids: Tensor, rows: int, padding: int, d_weight: Tensor) -> None:
    """Writes each row of `d_weight` once."""
    if d_weight.numel() == 0:
        return
    width, written = d_weight.shape[1], d_weight.new_zeros(rows, dtype=torch.int8)
    _scatter(d_y, ids, padding, d_weight, written)
    tile_rows, columns, warps = tile_settings(width, 8192, limits(d_y.device))
    tigon_embedding_zero_unused[(ceil_div(rows, tile_rows) * ceil_div(width, columns),)](
        d_weight, written, rows, width, tile_rows, columns, num_warps=warps
    )


def add_rows(d_y: Tensor, ids: Tensor, padding: int, d_weight: Tensor) -> None:
    """Adds the gradient to a contiguous `d_weight`, and touches only the rows that occur."""
    _scatter(d_y, ids, padding, d_weight, None)


def _scatter(d_y: Tensor, ids: Tensor, padding: int, d_weight: Tensor, written: Tensor | None) -> None:
    """Sums `d_y` by id. With `written`, it overwrites those rows of `d_weight` and marks them; else it adds to them."""
    if d_y.numel() == 0:
        return
    (rows, width), tokens = d_weight.shape, ids.numel()
    narrow = torch.int16 if rows <= 2**15 else torch.int32 if rows <= 2**31 else torch.int64
    keys, order = ids.reshape(-1).to(narrow).sort(stable=True)  # a radix sort makes one pass for each byte of a key
    chunk, at_a_time, columns, warps = chunk_settings(width, limits(d_y.device))
    chunks = ceil_div(tokens, chunk)
    sums = d_weight.new_empty(chunks, 2, width, dtype=torch.float32)
    d_y, grid = as_rows(d_y), (chunks * ceil_div(width, columns),)
    shared = keys, sums, d_weight, written, tokens, rows, padding, width, chunk, columns
    tigon_embedding_sum_chunks[grid](d_y, d_y.stride(0), order, *shared, num_warps=warps)
    tigon_embedding_join_chunks[grid](*shared, at_a_time, num_warps=warps)


@kernel(do_not_specialize=["tokens"], debug=True)  # without `debug`, the assert is left out
def tigon_embedding_forward(
    ids, weight, row_stride, column_stride, y, tokens, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    token, column, mask = tile_positions(tokens, width, ROWS, COLUMNS)
    row = tl.load(ids + token, token < tokens, 0).to(tl.int64)
    exists = (row >= 0) & (row < rows)
    values = tl.load(weight + row[:, None] * row_stride + column * column_stride, mask & exists[:, None], 0.0)
    tl.store(y + token[:, None] * width + column, values, mask)
    tl.device_assert(exists, "an id is out of bounds for the embedding's weight")


@triton.jit
def _key_at(keys, position, tokens):
    """The id at a position in the sorted order, and -1 outside it."""
    return tl.load(keys + position, (position >= 0) & (position < tokens), -1).to(tl.int64)


@triton.jit
def _has_gradient(key, rows, padding):
    return (key >= 0) & (key < rows) & (key != padding)


@triton.jit
def _finish_row(d_weight, written, row, column, width, total):
    places = d_weight + row * width + column
    if written is None:
        total += tl.load(places, column < width, 0.0).to(tl.float32)
    else:
        tl.store(written + row, 1)
    tl.store(places, total.to(d_weight.dtype.element_ty), column < width)


@triton.jit
def _chunk_and_columns(width, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    return (tl.program_id(0) // across).to(tl.int64), span(tl.program_id(0) % across, COLUMNS)


@kernel(do_not_specialize=["tokens", "padding"])
def tigon_embedding_sum_chunks(
    d_y, d_y_stride, order, keys, sums, d_weight, written, tokens, rows, padding, width,
    CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sums a chunk's runs. `sums[chunk, 0]` gets one that began earlier, and `sums[chunk, 1]` one that continues."""
    chunk, column = _chunk_and_columns(width, COLUMNS)
    first = chunk * CHUNK
    end = tl.minimum(first + CHUNK, tokens)
    earlier, key = _key_at(keys, first - 1, tokens), _key_at(keys, first, tokens)
    total = tl.zeros((COLUMNS,), tl.float32)
    for position in range(first, end):
        token, following = tl.load(order + position), _key_at(keys, position + 1, tokens)
        if _has_gradient(key, rows, padding):
            total += tl.load(d_y + token * d_y_stride + column, column < width, 0.0).to(tl.float32)
            if (following != key) | (position + 1 == end):
                if (key == earlier) | (key == following):
                    tl.store(sums + (2 * chunk + (key != earlier)) * width + column, total, column < width)
                else:
                    _finish_row(d_weight, written, key, column, width, total)
                total = tl.zeros((COLUMNS,), tl.float32)
        key = following


@kernel(do_not_specialize=["tokens", "padding"])
def tigon_embedding_join_chunks(
    keys, sums, d_weight, written, tokens, rows, padding, width,
    CHUNK: tl.constexpr, COLUMNS: tl.constexpr, AT_A_TIME: tl.constexpr,
):  # fmt: skip
    """Finishes the run that starts in this chunk and goes on, if there is one."""
    chunk, column = _chunk_and_columns(width, COLUMNS)
    first = chunk * CHUNK
    key = _key_at(keys, first + CHUNK - 1, tokens)
    crosses = (_key_at(keys, first - 1, tokens) != key) & (_key_at(keys, first + CHUNK, tokens) == key)
    if crosses & _has_gradient(key, rows, padding):
        total = tl.load(sums + (2 * chunk + 1) * width + column, column < width, 0.0)
        chunk += 1
        while _key_at(keys, chunk * CHUNK, tokens) == key:
            later = chunk + tl.arange(0, AT_A_TIME)
            mask = (_key_at(keys, later * CHUNK, tokens) == key)[:, None] & (column < width)
            total += tl.sum(load_tile(sums, width, 2 * later, column, mask), 0)
            chunk += AT_A_TIME
        _finish_row(d_weight, written, key, column, width, total)


@kernel()
def tigon_embedding_zero_unused(d_weight, written, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    absent = tl.load(written + row, row < rows, 1) == 0
    tl.store(d_weight + row[:, None] * width + column, 0.0, mask & absent[:, None])
