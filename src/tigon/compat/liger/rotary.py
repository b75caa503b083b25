"""Liger's rotary embeddings. Each reads one table column for a pair of channels."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.compat.liger.adapting import function_class
from tigon.ops.rope.op import rotate
from tigon.ops.rope.reference import HALVES, INTERLEAVED, Layout
from tigon.runtime.checks import check_floats, check_shape

__all__ = [  # noqa: RUF022
    "LigerRopeFunction", "LigerStridedRopeFunction", "liger_rope", "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss", "liger_rotary_pos_emb_vision",
    "LigerQwen2VLMRopeFunction", "liger_qwen2vl_mrope", "liger_multimodal_rotary_pos_emb",
    "LigerLlama4RopeFunction", "liger_llama4_text_rotary_pos_emb", "liger_llama4_vision_rotary_pos_emb",
    "apply_liger_llama4_rope_full",
]  # fmt: skip

Pair = tuple[Tensor, Tensor]
# Where a layout has its batch, heads, tokens and channels.
_HEADS_FIRST, _TOKENS_FIRST, _BATCH_SECOND = (0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3)


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, width: int | None, axes: tuple[int, ...], layout: Layout = HALVES
) -> Pair:
    """Rotates the first `width` channels: by default, one for each column of the [batch or 1, tokens, columns] cos."""
    check_floats("q", q)
    for name, tensor in {"k": k, "cos": cos, "sin": sin}.items():
        check_floats(name, tensor, q)
    if q.ndim != 4 or k.ndim != 4 or any(q.shape[axis] != k.shape[axis] for axis in (axes[0], *axes[2:])):
        raise ValueError(f"q has shape {list(q.shape)} and k {list(k.shape)}; expected 4 axes, alike but for the heads")
    check_shape("sin", sin, cos.shape, "as cos has")
    batch, _, tokens, channels = [q.shape[axis] for axis in axes]
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    # One sequence's table may be a cache for longer ones.
    if cos.ndim != 3 or not (cos.shape[:2] == (batch, tokens) or (cos.shape[0] == 1 and cos.shape[1] >= tokens)):
        raise ValueError(f"cos has shape {list(cos.shape)}; expected [{batch} or 1, {tokens}, columns]")
    width = min(cos.shape[2], channels) if width is None else width
    if width % 2 or not 0 < width <= min(channels, 2 * cos.shape[2]):
        raise ValueError(
            f"{width} channels are to turn; expected an even number, up to the {channels} of a head and up to twice "
            f"the {cos.shape[2]} columns of cos"
        )
    cos, sin = cos[:, :tokens, : width // 2], sin[:, :tokens, : width // 2]
    if axes == _HEADS_FIRST:
        q, k = rotate(q, k, cos, sin, layout._replace(column_per_pair=True), True)
        return q, k
    q, k = rotate(q.permute(axes), k.permute(axes), cos, sin, layout._replace(column_per_pair=True), True)
    back = [axes.index(axis) for axis in range(4)]
    return q.permute(back).contiguous(), k.permute(back).contiguous()


def _axes(unsqueeze_dim: int) -> tuple[int, ...]:
    """The layout of `q` and `k`. As in transformers, `unsqueeze_dim` is the axis of the heads."""
    if unsqueeze_dim not in (1, 2, -3, -2):
        raise ValueError(f"unsqueeze_dim is {unsqueeze_dim!r}; expected 1 or 2, the axis of the heads")
    return _HEADS_FIRST if unsqueeze_dim % 4 == 1 else _TOKENS_FIRST


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> Pair:  # fmt: skip
    """The tables are already those of the tokens' positions: neither Liger nor transformers reads `position_ids`."""
    check_floats("cos", cos)
    check_floats("sin", sin)
    axes = _axes(unsqueeze_dim)
    if cos.ndim == sin.ndim == 4:  # with an axis of 1 for the heads, which Liger looks for in both places
        unit = 1 if cos.shape[1] == 1 else 2
        axes = axes if unit == 2 and q.shape[1] == cos.shape[1] != q.shape[2] else _HEADS_FIRST
        cos, sin = cos.squeeze(unit), sin.squeeze(unit)
    return _rotated(q, k, cos, sin, rotary_dim, axes)


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """`q` and `k` are [tokens, heads, channels]."""
    q, k = _rotated(q[None], k[None], cos, sin, None, _TOKENS_FIRST)
    return q.squeeze(0), k.squeeze(0)


def _strided(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, seq_dim: int = 0) -> Pair:
    if seq_dim not in (0, 1):
        raise ValueError(f"seq_dim is {seq_dim!r}; expected 0 or 1")
    width = min(2 * cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    return _rotated(q, k, cos, sin, width, _TOKENS_FIRST if seq_dim else _BATCH_SECOND)


def liger_multimodal_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> Pair:
    """`cos` and `sin` stack the tables for time, height and width. Each table rotates its section of the pairs."""
    check_floats("cos", cos)
    if cos.ndim != 4 or cos.shape[0] != 3:
        raise ValueError(f"cos has shape {list(cos.shape)}; expected [3, batch or 1, tokens, channels]")
    check_shape("sin", sin, cos.shape, "as cos has")
    pairs = cos.shape[-1] // 2
    if len(mrope_section) != 3 or sum(mrope_section) != pairs:
        raise ValueError(f"mrope_section is {mrope_section}; expected three counts that add up to {pairs}")
    cos, sin = [
        torch.cat([part[layer] for layer, part in enumerate(table[..., :pairs].split(list(mrope_section), -1))], -1)
        for table in (cos, sin)
    ]
    return _rotated(q, k, cos, sin, 2 * pairs, _axes(unsqueeze_dim))


def _complex(q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None) -> Pair:
    """Rotates by a complex table, or by a real one that holds the real and imaginary parts side by side."""
    if freqs_cis.is_complex():
        parts = torch.view_as_real(freqs_cis.resolve_conj())
    else:
        is_split = freqs_cis.shape[-1] != q.shape[-1]
        parts = freqs_cis if is_split else freqs_cis.unflatten(-1, (-1, 2))
    if parts.ndim > 3 and parts.shape[-3] == 1 and parts.shape[-4] == q.shape[1]:  # an axis for the heads
        parts = parts.squeeze(-3)
    check_shape("freqs_cis", parts, (*parts.shape[:-2], q.shape[-1] // 2, 2), "a complex number for each pair")
    return _rotated(q, k, parts[..., 0], parts[..., 1], q.shape[-1], _TOKENS_FIRST, INTERLEAVED)


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    return _complex(xq, xk, freqs_cis)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> Pair:
    """Casting the model makes this table real. transformers then multiplies by it all the same, and so does this."""
    table = freqs_ci if freqs_ci.is_complex() else freqs_ci.to(torch.complex64)
    return _complex(query, key, table.reshape(-1, table.shape[-1]).to(query.device))


def apply_liger_llama4_rope_full(modeling_module: ModuleType) -> None:
    functions: dict[str, Any] = vars(modeling_module)
    functions["apply_rotary_emb"] = liger_llama4_text_rotary_pos_emb
    functions["vision_apply_rotary_emb"] = liger_llama4_vision_rotary_pos_emb


liger_rope, liger_qwen2vl_mrope = liger_rotary_pos_emb, liger_multimodal_rotary_pos_emb
LigerRopeFunction = function_class("LigerRopeFunction", liger_rotary_pos_emb)
LigerStridedRopeFunction = function_class("LigerStridedRopeFunction", _strided)
LigerQwen2VLMRopeFunction = function_class("LigerQwen2VLMRopeFunction", liger_multimodal_rotary_pos_emb)
LigerLlama4RopeFunction = function_class("LigerLlama4RopeFunction", _complex)
