"""The pointwise divergences' kernels. Forward reads both inputs once, and backward the teacher or the packed signs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.divergence.triton_utils import quick_log, weighted
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.runs import in_runs
from tigon.runtime.sizes import ceil_div, row_tile, warps_for
from tigon.runtime.triton_utils import exp, load_tile, store_tile, tile_positions


def settings(classes: int, device: Limits) -> tuple[int, int, int]:
    """Returns the rows, columns and warps of a tile. The columns are a multiple of 8, for the packed signs."""
    elements = min(16 * device.max_block, 2048) * device.tile_growth
    return *row_tile(max(classes, 8), elements, min(elements, device.max_block)), warps_for(elements, 8, device)


def forward(
    student: Tensor, teacher: Tensor, scored: Tensor | None, form: str, eps: float, by_class: bool, signed: bool,
    found: Tensor, signs: Tensor | None,
) -> None:  # fmt: skip
    if not student.numel():
        return
    classes, floor = student.shape[-1], max(eps, torch.finfo(torch.float32).tiny)  # `quick_log` takes no subnormal
    tile_rows, tile_columns, warps = settings(classes, limits(student.device))
    across = ceil_div(classes, tile_columns)
    out = found.view(-1, classes) if by_class else found.new_empty((len(found), across))
    for rows, (of_student, of_teacher) in in_runs(student, teacher):
        tigon_pointwise_divergence_forward[(ceil_div(len(of_student), tile_rows) * across,)](
            of_student, of_student.stride(0), of_teacher, of_teacher.stride(0), _flags(scored, rows),
            *((out[rows], None) if by_class else (None, out[rows])), None if signs is None else signs[rows],
            len(of_student), classes, floor, form, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip
    if not by_class:
        torch.sum(out, 1, out=found)


def backward(
    upstream: Tensor, kept: Tensor, scored: Tensor | None, form: str, by_class: bool, shape: list[int],
    dtype: torch.dtype, gradient: Tensor,
) -> None:  # fmt: skip
    if not gradient.numel():
        return
    classes = shape[-1]
    tile_rows, tile_columns, warps = settings(classes, limits(gradient.device))
    gradient = gradient.view(-1, classes)
    upstream = upstream.reshape(-1, classes) if by_class else upstream  # that of a sum is expanded, and stays so
    for rows, (of_kept,) in in_runs(kept):
        d_terms = (upstream[rows], *upstream.stride()) if by_class else (None, None, None)
        d_sums = (None, None) if by_class else (upstream[rows], upstream.stride(0))
        tigon_pointwise_divergence_backward[(ceil_div(len(of_kept), tile_rows) * ceil_div(classes, tile_columns),)](
            of_kept, of_kept.stride(0), _flags(scored, rows), *d_terms, *d_sums, gradient[rows], len(of_kept), classes,
            form, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip


def _flags(scored: Tensor | None, rows: slice) -> Tensor | None:
    return None if scored is None else scored[rows].view(torch.uint8)


@triton.jit
def _is_scored(flags, row, rows):
    if flags is None:
        return row < rows
    else:
        return tl.load(flags + row, row < rows, 0) != 0


@triton.jit
def _words(signs, stride, row, rows, classes, COLUMNS: tl.constexpr):
    """Pointers to this tile's words of signs, and their mask."""
    word = tl.program_id(0) % tl.cdiv(classes, COLUMNS) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)
    return signs + row[:, None] * stride + word, (row < rows)[:, None] & (word < tl.cdiv(classes, 8))


@kernel(do_not_specialize=["rows"], do_not_specialize_on_alignment=["flags", "sums", "signs"])
def tigon_pointwise_divergence_forward(
    student, s_stride, teacher, t_stride, flags, terms, sums, signs, rows, classes, floor,
    FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """It writes the `terms`, or each tile's `sums`. What is masked is loaded as 0, whose term is 0 in every form."""
    row, column, mask = tile_positions(rows, classes, ROWS, COLUMNS)
    read = mask & _is_scored(flags, row, rows)[:, None]
    s, t = load_tile(student, s_stride, row, column, read), load_tile(teacher, t_stride, row, column, read)
    if FORM == "total_variation":
        term = tl.abs(s - t) / 2
    elif FORM == "kl":
        term = weighted(t, quick_log(tl.maximum(t, floor)) - s)
    else:
        term = weighted(exp(t), t - s)
    if terms is None:
        across = tl.cdiv(classes, COLUMNS)
        tl.store(sums + row * across + tl.program_id(0) % across, tl.sum(term, 1), row < rows)
    else:
        store_tile(terms, classes, row, column, term, mask)
    if signs is not None:  # each is stored plus 1, in two bits
        fields = tl.where(s > t, 2, tl.where(s < t, 0, 1)).reshape(ROWS, COLUMNS // 8, 8)
        words, inside = _words(signs, tl.cdiv(classes, 8), row, rows, classes, COLUMNS)
        tl.store(words, tl.sum(fields << 2 * tl.arange(0, 8), 2).to(tl.int16), inside)


@kernel(do_not_specialize=["sums_stride", "rows"], do_not_specialize_on_alignment=["flags", "d_sums"])
def tigon_pointwise_divergence_backward(
    kept, stride, flags, d_terms, row_stride, class_stride, d_sums, sums_stride, gradient, rows, classes,
    FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, classes, ROWS, COLUMNS)
    scored = _is_scored(flags, row, rows)
    read = mask & scored[:, None]
    if d_terms is None:
        upstream = tl.load(d_sums + row * sums_stride, scored, 0.0)[:, None]
    else:
        upstream = tl.load(d_terms + row[:, None] * row_stride + column * class_stride, read, 0.0)
    if FORM == "total_variation":
        words, inside = _words(kept, stride, row, rows, classes, COLUMNS)
        fields = tl.load(words, inside, 0).to(tl.int32)[:, :, None] >> 2 * tl.arange(0, 8)
        d_student = ((fields & 3) - 1).reshape(ROWS, COLUMNS).to(tl.float32) * (upstream / 2)
    else:
        t = load_tile(kept, stride, row, column, read)
        d_student = weighted(t if FORM == "kl" else exp(t), -upstream)
    store_tile(gradient, classes, row, column, d_student, mask)
