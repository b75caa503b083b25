"""The two passes of `kernels.py` in PyTorch code, for devices on which no kernel runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap
from tigon.ops.token_stats.sums import VANISHED, Reduced, Request, Slopes, softcap_slope


def read(request: Request, found: Reduced, scores: Tensor, classes: slice, predicted: Tensor | None = None) -> None:
    logits = _logits(request, scores, request.ids, found.sums.dtype)
    columns = _columns(request.ids, classes)
    picked = logits.gather(1, columns.clamp(max=logits.shape[1] - 1))
    found.picked.copy_(picked.where(columns < logits.shape[1], found.picked))
    if predicted is not None:
        predicted.copy_(logits.argmax(1))

    shift, rest, moment, squares, logit_sum = found.sums.unbind(1)
    new_shift = logits.amax(1).maximum(shift)
    step = (shift - new_shift).clamp_(min=VANISHED)
    t = logits - new_shift[:, None]
    powers, shrink, rose = t.exp(), step.exp(), new_shift > shift
    if request.moment:
        moment.addcmul_(1 + rest, step).mul_(shrink).add_(t.clamp_(min=VANISHED).mul_(powers).sum(1))
    if request.squares:
        _add_to_excess(squares, shrink.square(), powers.square(), rose)
    if request.logit_sum:
        logit_sum += logits.sum(1)
    _add_to_excess(rest, shrink, powers, rose)
    shift.copy_(new_shift)


def write_gradient(request: Request, slopes: Slopes, scores: Tensor, classes: slice, gradient: Tensor) -> None:
    shift, constant, linear = slopes.line[:, :, None].unbind(1)
    logits = _logits(request, scores, slopes.dense, shift.dtype)
    t = logits - shift
    dense = t.exp().mul_(t.clamp_(min=VANISHED).mul_(linear).add_(constant)).mul_(softcap_slope(request, logits))
    gradient.copy_(F.pad(dense, (0, 1)).scatter_(1, _columns(slopes.ids, classes), slopes.at_ids)[:, :-1])


def _add_to_excess(excess: Tensor, shrink: Tensor, powers: Tensor, rose: Tensor) -> None:
    ones, small = powers.floor().sum(1), powers.frac().sum(1)
    excess.copy_(((excess + 1) * shrink + (ones - 1)).where(rose, excess + ones) + small)


def _logits(request: Request, scores: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns scores into logits, with 0 for a token whose first id is negative."""
    scores = scores.to(dtype).masked_fill(ids[:, :1] < 0, 0)
    return cap(scores.mul_(request.scale), request.softcap).div_(request.temperature)


def _columns(ids: Tensor, classes: slice) -> Tensor:
    """Returns each id's column in the tile, or the tile's width for an id outside it."""
    return (ids - classes.start).where((ids >= classes.start) & (ids < classes.stop), classes.stop - classes.start)
