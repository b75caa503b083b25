"""Chooses a linear loss's schedule from its sizes and its memory budget. Integer arithmetic only.

`extra_bytes` is the memory per token and class that a loss needs on top of the schedule's own tile, such as a teacher's
scores.
"""

import math
from typing import NamedTuple

import torch

from tigon.ops.linear_loss.problem import ALIGNMENT, Problem
from tigon.runtime.device import Limits, limits
from tigon.runtime.sizes import ceil_div, round_up

# Recomputing this share of the logits costs about what summing the weight gradient chunk by chunk does.
_CHEAP_RECOMPUTE = 0.125


class BorrowedBlock(NamedTuple):
    """A block of logits kept in the weight gradient's buffer, in rows that backward writes only after reading it."""

    classes: slice
    offset: int  # in logits, from the start of that buffer


class ByVocabulary(NamedTuple):
    """Backward walks the classes in order: the borrowed blocks, the `kept` block, and then those that it recomputes."""

    borrowed: tuple[BorrowedBlock, ...]
    kept: slice  # the classes whose logits are kept in a buffer of their own
    tile: tuple[int, int]  # tokens and classes recomputed at a time


class ByToken(NamedTuple):
    """Forward walks the tokens, and forms each chunk's gradients at once."""

    chunk: int  # tokens
    part: int  # the tokens that a `TileConsumer` takes at a time


Plan = ByVocabulary | ByToken | None  # None stands for `plain.py`


def class_step(device: Limits) -> int:
    """Blocks start at multiples of this many classes, so that sums over classes have one order in every plan."""
    return device.logit_tile[1] // 2


def choose(problem: Problem) -> Plan:
    """Returns the fastest plan for an eager call."""
    if not (problem.launches_kernels and (problem.want_hidden or problem.want_head)):
        return choose_without_keeping(problem)
    if problem.groups:
        common = choose(problem.as_widest())
        return common if isinstance(common, ByToken) else _by_vocabulary(problem, limits(problem.hidden.device))
    by_vocabulary, classes = _by_vocabulary(problem, limits(problem.hidden.device)), problem.weight.shape[0]
    if problem.want_weight and classes - by_vocabulary.kept.stop <= _CHEAP_RECOMPUTE * classes:
        return by_vocabulary
    return _by_token(problem) or by_vocabulary


def choose_without_keeping(problem: Problem, extra_bytes: int = 0) -> Plan:
    """Returns the fastest plan in which no logits outlive forward."""
    if not problem.launches_kernels:
        return None
    return _by_token(problem, extra_bytes) or choose_to_recompute(problem, extra_bytes)


def choose_by_vocabulary(problem: Problem, keep: bool) -> Plan:
    """Returns a plan for a gradient that forward cannot form. With `keep`, forward keeps what logits it can."""
    if keep and problem.launches_kernels and (problem.want_hidden or problem.want_head):
        return _by_vocabulary(problem, limits(problem.hidden.device))
    return choose_to_recompute(problem)


def choose_to_recompute(problem: Problem, extra_bytes: int = 0) -> Plan:
    """Returns the plan in which backward recomputes all logits."""
    if not problem.launches_kernels:
        return None
    return ByVocabulary((), slice(0, 0), _tile(problem, limits(problem.hidden.device), extra_bytes))


def may_drop_tokens(problem: Problem, plan: ByVocabulary) -> bool:
    """Whether backward should try to skip the tokens that have no gradient.

    It must recompute enough to repay a wait for their count, and an fp32 gather must fit in one tile's memory.
    """
    tokens, least = problem.hidden.shape[0], math.prod(limits(problem.hidden.device).logit_tile)
    recomputed = tokens * (problem.weight.shape[0] - plan.kept.stop)
    return not problem.summed and recomputed > least and 2 * problem.hidden.numel() <= math.prod(plan.tile)


def tile_after_dropping(problem: Problem, plan: ByVocabulary) -> tuple[int, int]:
    """Returns a tile for the tokens that are left, made smaller by the size of their gathered hidden states."""
    tokens, step = min(plan.tile[0], problem.hidden.shape[0]), class_step(limits(problem.hidden.device))
    return tokens, (math.prod(plan.tile) - problem.hidden.numel()) // tokens // step * step


def chunk_without_gradients(problem: Problem, extra_bytes: int) -> int:
    """Returns the tokens per chunk of a forward that forms no gradient, and so can use the weight gradient's memory."""
    device, unused = limits(problem.hidden.device), problem.weight.numel() * problem.weight_dtype.itemsize
    room = _spare_bytes(problem, device, extra_bytes) + (unused if problem.want_weight else 0)
    longest, step = max(room // _row_bytes(problem, extra_bytes), 1), device.logit_tile[0] // 32
    return _even_chunk(problem, longest // step * step) if longest >= step > 0 else longest


def chunk_beside_kept_tile(problem: Problem, extra_bytes: int) -> int:
    """Returns the tokens per chunk of a forward that keeps all [tokens, classes], or 0 if the budget is too small."""
    device, tokens = limits(problem.hidden.device), problem.hidden.shape[0]
    spare, step = (
        _spare_bytes(problem, device, extra_bytes) - tokens * _row_bytes(problem, 0),
        device.logit_tile[0] // 8,
    )
    room = spare + problem.weight.numel() * problem.weight_dtype.itemsize  # the head's gradient is not there yet
    longest = room // (_row_bytes(problem, extra_bytes) - _row_bytes(problem, 0)) // step * step
    return _even_chunk(problem, longest) if spare >= 0 and longest else 0


def longest_chunk(problem: Problem, extra_bytes: int = 0) -> int:
    """Returns the most tokens per chunk, or 0 if forward cannot form the gradients. It ignores the token count."""
    if not (problem.want_hidden or problem.want_head):
        return 0
    if problem.want_head and not problem.summed:  # d_weight sums over tokens before their upstream gradients exist
        return 0
    if (problem.squared or problem.by_probability) and problem.hidden.dtype == torch.float16:
        return 0  # these gradients have no bound, so no loss scale is known to fit them into fp16
    problem, device = problem.as_widest(), limits(problem.hidden.device)
    spare = _spare_bytes(problem, device, extra_bytes)
    # A chunk reads the whole head, and reads and writes its fp32 gradient: short ones are bound by memory.
    step = device.logit_tile[0] // (8 if problem.want_weight else 32)
    if problem.want_weight and problem.weight_dtype != torch.float32:
        if spare < problem.weight.numel() * 4:  # backward holds the sum beside the rounded gradient
            return 0
        spare -= problem.weight.numel() * (4 - problem.weight_dtype.itemsize)
    return spare // _row_bytes(problem, extra_bytes) // step * step


def _row_bytes(problem: Problem, extra_bytes: int) -> int:
    return round_up(problem.weight.shape[0], ALIGNMENT) * (problem.hidden.element_size() + extra_bytes)


def _by_token(problem: Problem, extra_bytes: int = 0) -> ByToken | None:
    """Plans by token. A consumer's extra tiles cover only half a chunk, so chunks can be longer and fewer."""
    if not (longest := longest_chunk(problem, extra_bytes)):
        return None
    part = longest
    if extra_bytes and problem.want_weight and problem.hidden.shape[0] > longest > 1:
        part = longest // 2
        longest += (longest - part) * extra_bytes // problem.hidden.element_size()
    return ByToken(_even_chunk(problem, longest), part if extra_bytes else problem.hidden.shape[0])


def _even_chunk(problem: Problem, longest: int) -> int:
    """Returns a chunk length of about `longest` or less that cuts the tokens into nearly equal chunks."""
    tokens = problem.hidden.shape[0]
    even = ceil_div(tokens, ceil_div(tokens, longest))
    return round_up(even, max(limits(problem.hidden.device).logit_tile[0] // 64, 4))


def _least_tile(problem: Problem, device: Limits, extra_bytes: int) -> tuple[int, int]:
    """Returns the smallest tile worth using. It is half as wide if the extra tiles outweigh the schedule's own."""
    return (
        (device.logit_tile[0], class_step(device)) if extra_bytes > problem.hidden.element_size() else device.logit_tile
    )


def _spare_bytes(problem: Problem, device: Limits, extra_bytes: int = 0) -> int:
    """Returns the bytes available for logits and accumulators: the budget, but never less than one tile."""
    tile_tokens, tile_classes = _least_tile(problem, device, extra_bytes)
    size, budget = problem.hidden.element_size(), problem.memory_budget
    if budget is None:
        classes, hidden_size = problem.weight.shape
        chunk = tile_tokens // 4 * (size + extra_bytes)
        if problem.want_weight:  # the fp32 sum's extra half, and one chunk's logits, which shrink with the least tile
            per_class = hidden_size * 2 + max(hidden_size * size, chunk * tile_classes // device.logit_tile[1])
        else:  # the gradient of wide hidden states fills the processors with half as many tokens
            per_class = chunk // 2 if hidden_size >= tile_tokens // 2 else chunk
        budget = round_up(classes, ALIGNMENT) * per_class
    return max(budget, tile_tokens * tile_classes * (size + extra_bytes))


def _by_vocabulary(problem: Problem, device: Limits) -> ByVocabulary:
    tokens, classes = problem.hidden.shape[0], problem.weight.shape[0]
    affordable = _spare_bytes(problem, device) // (tokens * problem.hidden.element_size())
    borrowed: tuple[BorrowedBlock, ...] = ()
    if problem.want_weight and tokens * classes > device.logit_tile[0] * device.logit_tile[1]:
        # The classes left out set the width of the last borrowed blocks, and narrow blocks are slow.
        borrowed = _borrow(problem, max(min(classes // 8, affordable // 2), device.logit_tile[1]), device)
    start = borrowed[-1].classes.stop if borrowed else 0
    fits = round_up(classes - start, ALIGNMENT) <= affordable
    stop = classes if fits else start + affordable // class_step(device) * class_step(device)
    return ByVocabulary(borrowed, slice(start, stop), _tile(problem, device))


def _borrow(problem: Problem, left_out: int, device: Limits) -> tuple[BorrowedBlock, ...]:
    """Packs logits into the end of the weight gradient, in the widest blocks that lie after their own rows of it."""
    tokens, (classes, hidden_size), step = problem.hidden.shape[0], problem.weight.shape, class_step(device)
    row = hidden_size * problem.weight_dtype.itemsize // problem.hidden.element_size()  # logits that fit a gradient row
    room = classes * row // ALIGNMENT * ALIGNMENT
    total = min(classes - left_out, (room - 2 * step * row) // tokens) // step * step
    blocks, start = [], 0
    while start < total:
        offset = room - (total - start) * tokens
        stop = min(total, offset // row // step * step)
        blocks.append(BorrowedBlock(slice(start, stop), offset))
        start = stop
    return tuple(blocks)


def _tile(problem: Problem, device: Limits, extra_bytes: int = 0) -> tuple[int, int]:
    """Returns the widest tile that the budget allows, since each tile reads and writes its tokens' `d_hidden`."""
    tokens, (tile_tokens, tile_classes) = problem.hidden.shape[0], _least_tile(problem, device, extra_bytes)
    logits = _spare_bytes(problem, device, extra_bytes) // (problem.hidden.element_size() + extra_bytes)
    if tokens * tile_classes > logits:
        return logits // tile_classes // tile_tokens * tile_tokens, tile_classes
    return tokens, logits // tokens // class_step(device) * class_step(device)
