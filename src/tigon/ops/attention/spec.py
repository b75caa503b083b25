"""Attention's cases, workloads and peers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.attention import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, two_lengths
from tigon.runtime.device import CRAMPED


def inputs(
    lengths: Sequence[int],
    heads: int,
    kv_heads: int,
    width: int,
    value_width: int | None = None,
    *,
    spread: float = 1.0,
    sink_mean: float | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """`spread` is the standard deviation of the scaled scores. There are sinks only if `sink_mean` is given."""

    def build(draw: Draw) -> Arguments:
        tokens = sum(lengths)
        given = {
            "q": draw.normal(tokens, heads, width, scale=spread, dtype=dtype),
            "k": draw.normal(tokens, kv_heads, width, dtype=dtype),
            "v": draw.normal(tokens, kv_heads, value_width or width, dtype=dtype),
            "cu_seqlens": draw.cu_seqlens(lengths),
            "max_seqlen": max(lengths, default=0),
        }
        if sink_mean is not None:
            given["sinks"] = draw.normal(heads, mean=sink_mean, dtype=dtype)
        return given | options

    return build


def _sample(draw: Draw, tokens: int) -> Arguments:
    return inputs(two_lengths(tokens), 2, 1, 32, sink_mean=0.0)(draw)


def _rows(tokens: int, length: int, heads: int, kv_heads: int, width: int) -> Callable[[Draw], Arguments]:
    return inputs([min(length, tokens - start) for start in range(0, tokens, length)], heads, kv_heads, width)


def _dense_matmuls(given: Arguments) -> Callable[[], object]:
    """The arithmetic of two matmuls forward and four backward over the visible pairs, as one matmul by cuBLAS."""
    q, side = given["q"], 4096
    pairs = sum(length * (length + 1) // 2 for length in given["cu_seqlens"].diff().tolist())
    left, right = q.new_ones(max(6 * pairs * q.shape[1] * q.shape[2] // side**2, 1), side), q.new_ones(side, side)
    return lambda: left @ right


def _flash() -> Callable[..., Any]:
    def run(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
        if not q.is_cuda:
            raise NotImplementedError("PyTorch's flash kernels take bounds only on a GPU")
        bounds = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
        return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, 0.0, True, False)[0]

    return run


def _workload(*shape: int) -> Workload:
    """It is not timed compiled: the reference reads the bounds on the host, so each batch would recompile."""
    label = "{} in rows of {}, {} + {} heads of {}"
    return Workload(label, _rows, shape, matmuls=_dense_matmuls, without=("compile",))


_RAGGED = (700, 1, 0, 129, 1024, 255)
_cramped = partial(Case, limits=CRAMPED)
_structural = partial(Case, dtypes=(torch.bfloat16,))  # what these reach does not depend on the dtype
_large = partial(Case, large=True)
_on_flash = partial(Case, large=True, dtypes=HALVES, limits={"beats_flash": False})

SPECS = (
    Spec(
        op.attention,
        reference.attention,
        cases=(
            Case("grouped", inputs((19, 45), 4, 2, 32), quick=True),
            _cramped("many-blocks", inputs((101, 37), 2, 1, 16), quick=True),
            _cramped("window", inputs((120, 9), 1, 1, 16, window=67)),
            _cramped("gpt-oss", inputs((50, 7), 2, 1, 16, window=5, sink_mean=1.0), quick=True),
            _cramped("softcap", inputs((40, 3), 2, 2, 16, spread=3.0, softcap=2.0, scale=0.3)),
            _structural("bidirectional", inputs((70, 16), 1, 1, 16, causal=False), limits=CRAMPED),
            _structural("bidirectional-window", inputs((110,), 1, 1, 16, causal=False, window=40), limits=CRAMPED),
            _structural("empty-and-one-token", inputs((0, 1, 0, 0, 33, 1, 1, 2, 0), 2, 1, 16), limits=CRAMPED),
            _structural("band", inputs((75, 0, 7), 4, 2, 256, 136, window=40, softcap=5.0), limits=CRAMPED),
            _structural("band-in-whole-tiles", inputs((200,), 1, 1, 192, 128, window=40)),
            _structural("wide-heads", inputs((70, 7), 2, 1, 256, causal=False, window=50, softcap=5.0), limits=CRAMPED),
            _structural("whole-groups", inputs((35,), 8, 4, 16), limits=CRAMPED),
            _structural("split-groups", inputs((35,), 8, 2, 16), limits=CRAMPED),
            Case("odd-widths", inputs((21, 6), 3, 1, 37, 5)),
            _structural("narrow-values", inputs((20, 9), 2, 2, 128, 16)),
            _structural("narrow-keys", inputs((20, 9), 2, 2, 24, 128)),
            _structural("narrower-values", inputs((20, 9), 2, 2, 192, 128)),
            Case("widest", inputs((35,), 2, 1, 512)),
            Case("peaked", inputs((30, 30), 2, 1, 32, spread=20.0)),
            Case("dominant-sinks", inputs((20,), 2, 1, 16, sink_mean=8.0)),
            Case(
                "autocast", inputs((9, 14), 2, 1, 32, sink_mean=0.0, dtype=torch.float32), dtypes=HALVES, autocast=True
            ),
            Case("loss-scale", inputs((9, 14), 2, 1, 32), dtypes=(torch.float16,), loss_scale=1024.0),
            _large("model-sized", inputs(_RAGGED, 16, 4, 128)),
            _large("model-sized-gpt-oss", inputs(_RAGGED, 16, 2, 64, window=128, sink_mean=1.0)),
            _large("model-sized-gemma", inputs(_RAGGED, 4, 1, 256, window=512, softcap=50.0)),
            _large("model-sized-gemma-global", inputs(_RAGGED, 4, 1, 256), dtypes=HALVES),
            _large("model-sized-band", inputs(_RAGGED, 4, 2, 192, 128, window=200), dtypes=HALVES),
            _large(
                "model-sized-past-the-band",
                inputs(_RAGGED, 4, 2, 256, window=512),
                dtypes=(torch.bfloat16,),
                limits={"max_band_bytes": 0},
            ),
            _large("model-sized-encoder", inputs(_RAGGED, 4, 4, 80, causal=False), dtypes=HALVES),
            _large("model-sized-latent", inputs(_RAGGED, 4, 4, 192, 128), dtypes=HALVES),
            _large("model-sized-widest", inputs(_RAGGED, 4, 1, 512)),
            _on_flash("flash", inputs(_RAGGED, 16, 4, 128)),
            _on_flash("flash-window", inputs(_RAGGED, 4, 1, 256, window=200)),
            _on_flash("flash-bidirectional-window", inputs(_RAGGED, 4, 4, 80, causal=False, window=65)),
            _on_flash("flash-one-token-each", inputs((1, 0, 1, 1), 4, 2, 64)),
        ),
        sample=_sample,
        bad_arguments=(
            ("q", lambda given: given["q"][0]),
            ("q", lambda given: given["q"].repeat(1, 1, 17)),
            ("k", lambda given: given["k"][1:]),
            ("k", lambda given: given["k"][..., 1:]),
            ("k", lambda given: given["k"].repeat(1, 3, 1)),
            ("k", lambda given: given["k"].float()),
            ("v", lambda given: given["v"].repeat(1, 2, 1)),
            ("cu_seqlens", lambda given: given["cu_seqlens"][None]),
            ("cu_seqlens", lambda given: given["cu_seqlens"][:0]),
            ("cu_seqlens", lambda given: given["cu_seqlens"].float()),
            ("max_seqlen", lambda _: -1),
            ("max_seqlen", lambda _: 8.0),
            ("causal", lambda _: 1),
            ("scale", lambda _: 0.0),
            ("window", lambda _: 0),
            ("window", lambda _: 2.5),
            ("softcap", lambda _: -1.0),
            ("sinks", lambda given: given["sinks"][1:]),
        ),
        workloads=(
            _workload(8192, 2048, 32, 8, 128),
            _workload(8192, 2048, 32, 8, 64),
            _workload(8192, 2048, 4, 1, 256),
        ),
        peers={"flash": _flash},
    ),
)
