"""Neighbourhood attention, on `attention`'s kernels.

Tokens meet only if their positions have the same remainder by the dilation. So a dilated window is a plain window over
each of the interleaved subsequences.
"""

import torch
from torch import Tensor

from tigon.ops.attention.op import MAX_WIDTH, attend
from tigon.runtime.checks import check_dtype, check_floats, check_integer, check_positive, check_shape
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import refuse_dtensors

_WIDEST_TOKEN = 2**23  # elements. In attention's kernels, offsets inside a tile have 32 bits.


def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, *, dilation: int = 1, scale: float | None = None
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v`, where the query at i sees the keys at `i + dilation * n` for |n| < window.

    Near either end of a sequence a query sees fewer keys: the window is cut, and not shifted.

    Args:
        q, k: [batch, heads, length, width], floats of one dtype.
        v: [batch, heads, length, value_width], in the same dtype.
        window: A query sees `2 * window - 1` keys, its own among them.
        dilation: The distance between those keys.
        scale: By default `width ** -0.5`.

    Returns:
        [batch, heads, length, value_width], in that dtype or autocast's. Heads and tokens have the memory order of `q`.
    """
    _check_tensors(q, k, v)
    for name, value in (("window", window), ("dilation", dilation)):
        check_integer(name, value)
        check_positive(name, value)
    if scale is not None:
        check_positive("scale", scale)
    batch, heads, length, width = q.shape
    options, dtype = (window, dilation, width**-0.5 if scale is None else float(scale)), matmul_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.stride(1) < q.stride(2):  # a projection's [batch, length, heads, width], transposed
        return _attend_rows(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *options).transpose(1, 2)
    q, k, v = (x.flatten(0, 1).unsqueeze(2) for x in (q, k, v))
    return _attend_rows(q, k, v, *options).view(batch, heads, length, v.shape[3])


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, window: int, dilation: int, scale: float) -> Tensor:
    """Attends within each row. `q`, `k`, `v` and the result are [rows, length, heads, width]."""
    rows, length, heads, width = q.shape
    shape, longest = v.shape, (length + dilation - 1) // dilation
    if length % dilation == 0 and dilation * heads * max(width, shape[3]) <= _WIDEST_TOKEN:
        # Subsequences of one length can pass for more heads, which takes no copy.
        q, k, v = (x.reshape(rows * longest, dilation * heads, x.shape[3]) for x in (q, k, v))
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * longest
        return attend(q, k, v, bounds, longest, False, scale, window, None, None).view(shape)

    # The others are laid end to end, as sequences of their own.
    count = max(min(dilation, length), 1)
    position, index = torch.arange(length, device=q.device), torch.arange(rows * count + 1, device=q.device)
    place = _start(position % count, length, count) + position // count
    bounds = (index // count * length + _start(index % count, length, count)).int()
    q, k, v = (_moved(x, place).flatten(0, 1) for x in (q, k, v))
    out = attend(q, k, v, bounds, longest, False, scale, window, None, None)
    return _moved(out.view(shape), _moved(position[None], place)[0])


def _start(remainder: Tensor, length: int, count: int) -> Tensor:
    """Returns where a subsequence starts, once they lie end to end. The first `length % count` have one more token."""
    return remainder * (length // count) + remainder.clamp(max=length % count)


def _moved(x: Tensor, place: Tensor) -> Tensor:
    """Moves token i to `place[i]`. It scatters, since a gather's backward would add with atomics."""
    moved = x.new_empty(x.shape)
    moved[:, place] = x
    return moved


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(name, x, q)
        if matmul_dtype(x) != matmul_dtype(q):  # autocast may bring them to one
            check_dtype(name, x, q.dtype, "as q has")
        if x.ndim != 4 or x.shape[1] == 0 or not 0 < x.shape[3] <= MAX_WIDTH:
            expected = f"[batch, heads, length, width], with a head or more, and a width from 1 to {MAX_WIDTH}"
            raise ValueError(f"{name} has shape {list(x.shape)}; expected {expected}")
    if q.shape[0] * q.shape[1] * q.shape[2] >= 2**31:
        raise ValueError(f"q has shape {list(q.shape)}; expected fewer than 2^31 queries")
    check_shape("k", k, q.shape, "as q has")
    check_shape("v", v, (*q.shape[:3], v.shape[3]), "with the batch, heads and length of q")
    refuse_dtensors(q=q, k=k, v=v)
