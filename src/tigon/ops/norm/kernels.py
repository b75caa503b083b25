"""The norms' kernels. Compile-time switches add a mean, a bias, groups, and an `other` input (see `Form.join`).

With n = (x - mean) * inverse_rms and g = d_y * scale:

    d_x = (g - n * mean(g * n) - mean(g)) * inverse_rms        d_weight = sum(d_y * n)        d_bias = sum(d_y)

An RMS norm has neither mean(x) nor mean(g). `width` is that of one group. A row that fits one block is read once; a
wider one is read once more for each statistic.

A modulation has a row of `other` and of `bias` for each `section` of rows. DyT puts its alpha in place of inverse_rms,
and a tanh around n.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.norm.column_sums import sum_columns
from tigon.ops.norm.settings import backward_settings, forward_settings
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector, strided_rows, zero
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import TRITON_DTYPES, exp, load_tile, span, store_tile, tanh

_SHARED = ("modulate", "tanh")  # joins in which rows share `other`, so that its gradient is a sum


def forward(
    x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, dtype: torch.dtype, rounding: torch.dtype | None, offset: float, centred: bool, groups: int,
    join: str, activation: str,
    y: Tensor, total: Tensor | None, mean: Tensor | None, inverse_rms: Tensor,
) -> None:  # fmt: skip
    if x.numel() == 0:
        zero(mean, inverse_rms)
        return
    if other is None:
        join, total = "none", None
    width = x.shape[-1] // groups
    rows = inverse_rms.numel() // groups
    tile = forward_settings(width, limits(x.device))
    tigon_norm_forward[(ceil_div(rows, tile.rows) * groups,)](
        *strided_rows(x), *strided_rows(other), dense_vector(weight), *strided_rows(bias), y, total, mean, inverse_rms,
        rows, _section(x, other, join), width, eps, offset, join, activation, TRITON_DTYPES[rounding or torch.float32],
        groups, width <= tile.columns, tile.rows, tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def backward(
    d_y: Tensor, x: Tensor, other: Tensor | None, weight: Tensor | None, mean: Tensor | None, inverse_rms: Tensor,
    offset: float, join: str, activation: str,
    x_dtype: object, other_dtype: object, weight_dtype: object, bias_dtype: object,
    d_x: Tensor | None, d_other: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if x.numel() == 0:
        zero(d_other, d_weight, d_bias)
        return
    bytes_read = d_y.element_size() + x.element_size()
    if other is None:
        join = "none"
    elif join not in _SHARED:
        bytes_read += other.element_size()
    groups, channels, device = inverse_rms.shape[-1], x.shape[-1], limits(x.device)
    rows, width = inverse_rms.numel() // groups, channels // groups
    tile = backward_settings(width, bytes_read, join, device)
    section = _section(x, other, join)
    sections = rows // section if section else 1
    strips = ceil_div(width, tile.columns) * groups * sections
    inputs = (*strided_rows(d_y), *strided_rows(x), *strided_rows(other), dense_vector(weight), mean, inverse_rms)
    switches = (join, activation, groups, tile.rows, tile.columns)

    row_means = None
    # After an add whose sum is unused, the join is "none" and `d_other` is still the residual's gradient.
    through_norm = d_x is not None or (d_other is not None and join in ("none", "add", "gate_before"))
    if width > tile.columns and join != "tanh" and through_norm:
        row_means = inverse_rms.new_empty((rows, groups, 2))
        tigon_norm_backward_row_means[(ceil_div(rows, tile.rows) * groups,)](
            *inputs, row_means, rows, section, width, offset, *switches, num_warps=tile.warps
        )

    # Each processor runs one worker, which loops over rows and sums its own part of the weight gradient.
    workers = min(ceil_div(section or rows, tile.rows), max(device.processors // strips, 1))
    shape = (workers, sections * channels)
    weight_sums = None if d_weight is None else inverse_rms.new_empty(shape)
    bias_sums = None if d_bias is None else inverse_rms.new_empty(shape)
    other_sums = d_other
    if d_other is not None and join in _SHARED:
        other_sums = inverse_rms.new_empty(workers * strips if join == "tanh" else shape)
    tigon_norm_backward[(workers * strips,)](
        *inputs, row_means, d_x, other_sums, weight_sums, bias_sums, rows, section, width, offset, workers,
        *switches, tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    if join == "modulate":
        sum_columns(other_sums, d_other, bias_sums, d_bias, *shape, device, tallest=16)
        bias_sums = d_bias = None
    elif join == "tanh":
        sum_columns(other_sums, d_other, None, None, workers * strips, 1, device)
    sum_columns(weight_sums, d_weight, bias_sums, d_bias, workers * sections, channels, device)


def _section(x: Tensor, other: Tensor | None, join: str) -> int | None:
    """Under a modulation, the number of rows of `x` that share one row of `other`."""
    return x.numel() // other.numel() if other is not None and join == "modulate" else None


@triton.jit
def load_scale(weight, column, inside, offset):
    """`weight + offset` as a row, or 1 if there is no weight."""
    scale = 1.0
    if weight is not None:
        scale = tl.load(weight + column, inside, 0.0).to(tl.float32)[None, :] + offset
    return scale


@triton.jit
def _load_statistic(statistic, row, rows, group, GROUPS: tl.constexpr):
    value = 0.0
    if statistic is not None:
        value = tl.load(statistic + row * GROUPS + group, row < rows, 0.0)[:, None]
    return value


@triton.jit
def _load_gate(gate, stride, row, column, mask, ACTIVATION: tl.constexpr):
    """The activation and its derivative."""
    values = load_tile(gate, stride, row, column, mask)
    sigmoid = 1 / (1 + exp(-values))
    if ACTIVATION == "one_plus":
        activated, slope = 1 + values, 1.0
    elif ACTIVATION == "silu":
        activated, slope = values * sigmoid, sigmoid + values * sigmoid * (1 - sigmoid)
    else:
        activated, slope = sigmoid, sigmoid * (1 - sigmoid)
    return activated, slope


@triton.jit
def load_input(x, x_stride, other, other_stride, row, column, mask, JOIN: tl.constexpr, ACTIVATION: tl.constexpr):
    """The values to normalise: `x`, after any residual add or gate that comes before the norm."""
    values = load_tile(x, x_stride, row, column, mask)
    if JOIN == "add":
        values += load_tile(other, other_stride, row, column, mask)
        if x.dtype.element_ty == other.dtype.element_ty:  # any two dtypes that differ promote to fp32
            values = values.to(x.dtype.element_ty).to(tl.float32)
    if JOIN == "gate_before":
        values *= _load_gate(other, other_stride, row, column, mask, ACTIVATION)[0]
    return values


@kernel(do_not_specialize=["rows", "section"])
def tigon_norm_forward(
    x, x_stride, other, other_stride, weight, bias, bias_stride, y, total, mean, inverse_rms,
    rows, section, width, eps, offset,
    JOIN: tl.constexpr, ACTIVATION: tl.constexpr, ROUNDING: tl.constexpr, GROUPS: tl.constexpr,
    ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, group = span(tl.program_id(0) // GROUPS, ROWS), tl.program_id(0) % GROUPS
    lane = tl.arange(0, COLUMNS)
    first, live = group * width + lane, (row < rows)[:, None]
    values = load_input(x, x_stride, other, other_stride, row, first, live & (lane < width), JOIN, ACTIVATION)
    if total is not None and ONE_BLOCK:
        store_tile(total, GROUPS * width, row, first, values, live & (lane < width))

    centre = 0.0
    if mean is not None:  # the variance is that of centred values, so a large mean cancels nothing
        sums = values
        if not ONE_BLOCK:
            for start in range(COLUMNS, width, COLUMNS):
                mask = live & (start + lane < width)
                sums += load_input(x, x_stride, other, other_stride, row, first + start, mask, JOIN, ACTIVATION)
        centres = tl.sum(sums, 1) / width
        tl.store(mean + row * GROUPS + group, centres, row < rows)
        centre = centres[:, None]
        values = tl.where(lane < width, values - centre, 0.0)

    if JOIN == "tanh":
        inverse = tl.zeros((ROWS,), tl.float32) + tl.load(other).to(tl.float32)
    else:
        squares = values * values
        if not ONE_BLOCK:
            for start in range(COLUMNS, width, COLUMNS):
                mask = live & (start + lane < width)
                more = load_input(x, x_stride, other, other_stride, row, first + start, mask, JOIN, ACTIVATION)
                squares += tl.where(mask, (more - centre) * (more - centre), 0.0)
        inverse = tl.rsqrt(tl.sum(squares, 1) / width + eps)
    tl.store(inverse_rms + row * GROUPS + group, inverse, row < rows)

    for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
        column, inside = first + start, start + lane < width
        if not ONE_BLOCK:
            values = load_input(x, x_stride, other, other_stride, row, column, live & inside, JOIN, ACTIVATION)
            if total is not None:
                store_tile(total, GROUPS * width, row, column, values, live & inside)
            values -= centre
        normed = (values * inverse[:, None]).to(ROUNDING).to(tl.float32)
        if JOIN == "tanh":
            normed = tanh(normed)
        result = normed * load_scale(weight, column, inside, offset)
        if weight is not None and (bias is not None or (JOIN == "gate_after" or JOIN == "modulate")):  # noqa: SIM102
            if weight.dtype.element_ty == ROUNDING:
                result = result.to(ROUNDING).to(tl.float32)
        if JOIN == "modulate":
            result *= _load_gate(other, other_stride, row // section, column, live & inside, ACTIVATION)[0]
            if bias is not None:
                result += load_tile(bias, bias_stride, row // section, column, live & inside)
        elif bias is not None:
            result += tl.load(bias + column, inside, 0.0).to(tl.float32)[None, :]
        if JOIN == "gate_after":
            result *= _load_gate(other, other_stride, row, column, live & inside, ACTIVATION)[0]
        store_tile(y, GROUPS * width, row, column, result, live & inside)


@kernel(do_not_specialize=["rows", "section"])
def tigon_norm_backward_row_means(
    d_y, d_y_stride, x, x_stride, other, other_stride, weight, mean, inverse_rms, row_means,
    rows, section, width, offset,
    JOIN: tl.constexpr, ACTIVATION: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes mean(g * n) and mean(g) to `row_means`, for rows wider than a block."""
    row, group = span(tl.program_id(0) // GROUPS, ROWS), tl.program_id(0) % GROUPS
    centre = _load_statistic(mean, row, rows, group, GROUPS)
    inverse = _load_statistic(inverse_rms, row, rows, group, GROUPS)
    products, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        lane = start + tl.arange(0, COLUMNS)
        column, mask = group * width + lane, (row < rows)[:, None] & (lane < width)
        scaled = load_tile(d_y, d_y_stride, row, column, mask) * load_scale(weight, column, lane < width, offset)
        values = load_tile(x, x_stride, row, column, mask)
        if JOIN == "gate_before":
            values *= _load_gate(other, other_stride, row, column, mask, ACTIVATION)[0]
        if JOIN == "gate_after":
            scaled *= _load_gate(other, other_stride, row, column, mask, ACTIVATION)[0]
        if JOIN == "modulate":
            scaled *= _load_gate(other, other_stride, row // section, column, mask, ACTIVATION)[0]
        products += scaled * ((values - centre) * inverse)
        sums += scaled
    tl.store(row_means + (row * GROUPS + group) * 2, tl.sum(products, 1) / width, row < rows)
    if mean is not None:
        tl.store(row_means + (row * GROUPS + group) * 2 + 1, tl.sum(sums, 1) / width, row < rows)


@triton.jit
def _row_mean(values, width, row_means, at, live):
    """Each row's mean of `values`, or for wider rows the one that `tigon_norm_backward_row_means` wrote."""
    return (tl.sum(values, 1) / width if row_means is None else tl.load(row_means + at, live, 0.0))[:, None]


@kernel(do_not_specialize=["rows", "section", "workers"])
def tigon_norm_backward(
    d_y, d_y_stride, x, x_stride, other, other_stride, weight, mean, inverse_rms, row_means,
    d_x, d_other, weight_sums, bias_sums, rows, section, width, offset, workers,
    JOIN: tl.constexpr, ACTIVATION: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Where rows share `other`, `d_other` takes this program's part of its gradient, as the other two sums do."""
    worker, strip = tl.program_id(0) % workers, tl.program_id(0) // workers
    first, count, slot = 0, rows, worker.to(tl.int64)
    if JOIN == "modulate":  # a worker stays within one section
        sections = rows // section
        own, strip = (strip % sections).to(tl.int64), strip // sections
        first, count, slot = own * section, section, slot * sections + own
        rows = first + section
    group, lane = strip % GROUPS, strip // GROUPS * COLUMNS + tl.arange(0, COLUMNS)
    column, inside = group * width + lane, lane < width
    scale = load_scale(weight, column, inside, offset)
    d_weight, d_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    d_alpha = tl.zeros((ROWS,), tl.float32)
    if JOIN == "modulate":
        scale *= load_scale(other + own * other_stride, column, inside, 1.0)
    for block in tl.range(worker, tl.cdiv(count, ROWS), workers, num_stages=STAGES):
        row = first + span(block, ROWS)
        mask = (row < rows)[:, None] & inside
        inverse = _load_statistic(inverse_rms, row, rows, group, GROUPS)
        values = load_tile(x, x_stride, row, column, mask)
        if JOIN == "gate_before" or JOIN == "gate_after":
            gate, slope = _load_gate(other, other_stride, row, column, mask, ACTIVATION)
        if JOIN == "gate_before":
            values, slope = values * gate, values * slope
        if mean is not None:
            values -= _load_statistic(mean, row, rows, group, GROUPS)
        normed = tanh(values * inverse) if JOIN == "tanh" else values * inverse
        upstream = load_tile(d_y, d_y_stride, row, column, mask)
        if JOIN == "gate_after":
            if d_other is not None:
                store_tile(d_other, GROUPS * width, row, column, normed * scale * upstream * slope, mask)
            upstream *= gate
        if weight_sums is not None or (JOIN == "modulate" and d_other is not None):
            d_weight += upstream * normed
        if bias_sums is not None:
            d_bias += upstream

        scaled, at = upstream * scale, (row * GROUPS + group) * 2
        if JOIN == "tanh":
            d_values = scaled * (1 - normed * normed)
            d_alpha += tl.sum(d_values * values, 1)
        else:
            d_values = scaled - normed * _row_mean(scaled * normed, width, row_means, at, row < rows)
        if mean is not None:
            d_values -= _row_mean(scaled, width, row_means, at + 1, row < rows)
        d_values *= inverse
        if JOIN == "add":
            d_values += load_tile(other, other_stride, row, column, mask)
        if d_x is not None:
            store_tile(d_x, GROUPS * width, row, column, d_values * gate if JOIN == "gate_before" else d_values, mask)
        if d_other is not None and (JOIN == "none" or (JOIN == "add" or JOIN == "gate_before")):
            d_values = d_values * slope if JOIN == "gate_before" else d_values
            store_tile(d_other, GROUPS * width, row, column, d_values, mask)

    mine, d_scale = (slot * GROUPS * width + column)[None, :], tl.sum(d_weight, 0, keep_dims=True)
    if JOIN == "tanh" and d_other is not None:
        tl.store(d_other + tl.program_id(0), tl.sum(d_alpha))
    if JOIN == "modulate":  # the scale is a product, of the weight's part and the section's
        if d_other is not None:
            tl.store(d_other + mine, d_scale * load_scale(weight, column, inside, offset), inside)
        d_scale *= load_scale(other + own * other_stride, column, inside, 1.0)
    if weight_sums is not None:
        tl.store(weight_sums + mine, d_scale, inside)
    if bias_sums is not None:
        tl.store(bias_sums + mine, tl.sum(d_bias, 0, keep_dims=True), inside)
