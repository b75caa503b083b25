"""The scans' cases, workloads and peers."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.delta_rule import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, two_lengths
from tigon.runtime.device import CRAMPED


def inputs(
    batch: int,
    tokens: int | Sequence[int],
    heads: int,
    width: int,
    value_width: int | None = None,
    *,
    group: int = 1,
    gates: tuple[float, float] = (1e-3, 1.0),
    rates: tuple[float, float] = (0.0, 1.0),
    key_spread: float | None = None,
    state: bool = False,
    normalize_qk: bool = True,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """`tokens` is the length of each row, or the lengths of the sequences that fill the rows.

    -g is log-uniform within `gates`, and beta uniform within `rates`. With a `key_spread`, a head's keys lie that
    far from one direction.
    """

    def build(draw: Draw) -> Arguments:
        rows = batch, tokens if isinstance(tokens, int) else sum(tokens) // batch
        spread, (low, high) = 1.0 if normalize_qk else width**-0.5, map(math.log, gates)
        q, k = (draw.normal(*rows, heads // group, width, scale=spread, dtype=dtype) for _ in range(2))
        if key_spread is not None:
            k = (k[:1, :1] + key_spread * k).detach().requires_grad_()
        given = {
            "q": q,
            "k": k,
            "v": draw.normal(*rows, heads, value_width or width, dtype=dtype),
            "g": (low + (high - low) * draw.uniform(*rows, heads)).exp().neg().requires_grad_(),
            "beta": (rates[0] + (rates[1] - rates[0]) * draw.uniform(*rows, heads)).to(q.dtype).requires_grad_(),
            "normalize_qk": normalize_qk,
        }
        if state:
            sequences = batch if isinstance(tokens, int) else len(tokens)
            given["initial_state"] = draw.normal(sequences, heads, width, value_width or width, dtype=torch.float32)
        if not isinstance(tokens, int):
            given["cu_seqlens"] = draw.cu_seqlens(tokens)
        return given | options

    return build


def mamba2_inputs(*shape: Any, skip: bool = True, **options: Any) -> Callable[[Draw], Arguments]:
    """Takes the arguments of `inputs`, whose `width` is the state size, and whose `gates` bound dt."""

    def build(draw: Draw) -> Arguments:
        given = inputs(*shape, normalize_qk=False, **options)(draw)
        heads = given["v"].shape[2]
        found = {
            "x": given["v"],
            "dt": given["g"].detach().neg().to(given["v"].dtype).requires_grad_(),
            "A": (-0.25 - draw.uniform(heads)).requires_grad_(),
            "B": given["k"],
            "C": given["q"],
            "D": draw.normal(heads) if skip else None,
            "cu_seqlens": given.get("cu_seqlens"),
        }
        if "initial_state" in given:
            found["initial_state"] = given["initial_state"].detach().mT.contiguous().requires_grad_()
        return found

    return build


def _bytes_moved(*names: str) -> Callable[[Arguments], tuple[int, int]]:
    """Forward reads these and writes a result like the last. Backward reads those too, and writes gradients."""

    def count(given: Arguments) -> tuple[int, int]:
        size, result = sum(given[name].nbytes for name in names), given[names[-1]].nbytes
        return size + result, 2 * size + result

    return count


def _fla() -> Callable[..., Any]:
    function = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize_qk: bool) -> Any:
        if not q.is_cuda:
            raise NotImplementedError("flash-linear-attention needs a GPU")
        return function(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=normalize_qk)

    return run


def _workload(label: str, build: Any, shape: tuple[int, ...], *names: str) -> Workload:
    """It is not timed under `torch.compile`, which would unroll the reference's loop over the chunks."""
    return Workload(label, build, shape, _bytes_moved(*names), varies=1, without=("compile",))


_delta_workload = partial(_workload, "{} x {}, {} heads of {}", inputs)
_DELTA_BYTES = "g", "beta", "q", "k", "v"
_RAGGED, _STEEP, _GENTLE = (300, 1, 0, 129, 512, 63), (5.0, 40.0), (1e-7, 1e-4)
_cramped = partial(Case, limits=CRAMPED)
_structural = partial(Case, dtypes=(torch.bfloat16,))  # what these reach does not depend on the dtype
_numeric = partial(Case, dtypes=(torch.bfloat16, torch.float32))  # fp16 takes fp32's path
_large = partial(Case, large=True)
_BAD_BOUNDS = (
    ("cu_seqlens", lambda given: given["cu_seqlens"][None]),
    ("cu_seqlens", lambda given: given["cu_seqlens"].float()),
)

SPECS = (
    Spec(
        op.gated_delta_rule,
        reference.gated_delta_rule,
        cases=(
            Case("rows", inputs(2, 70, 1, 32), quick=True),
            _cramped("grouped-with-state", inputs(1, (37, 18), 2, 16, 24, group=2, state=True), quick=True),
            _numeric("plain-keys", inputs(1, 70, 1, 32, normalize_qk=False, scale=0.3, rates=(0.0, 0.8))),
            _structural("empty-and-one-token", inputs(1, (0, 1, 0, 17, 1, 0), 1, 16, state=True), limits=CRAMPED),
            _structural("bounds-across-rows", inputs(2, (3, 9, 2), 1, 16)),
            _structural("odd-widths", inputs(1, 21, 3, 37, 5, state=True)),
            _numeric("wide", inputs(1, 70, 1, 256, 136)),
            # A scan's last block is all padding: at keys of 256 on Hopper, and in "rows" on other cards. The longer
            # sequence comes first, so that a stray store into the next one would land after the right store.
            _structural("block-of-padding", inputs(1, (70, 5), 2, 256, 96, state=True)),
            _numeric("steep-decay", inputs(1, 70, 1, 32, gates=_STEEP, state=True)),
            _numeric("no-decay", inputs(1, 140, 1, 32, gates=_GENTLE, state=True)),
            _numeric("mixed-decay", inputs(1, 70, 1, 32, gates=(1e-4, 1e3))),
            _numeric("equal-keys", inputs(1, 140, 1, 32, gates=_GENTLE, rates=(1.9, 2.0), key_spread=0.0)),
            _numeric("nearly-parallel-keys", inputs(1, 140, 1, 32, gates=_GENTLE, rates=(0.0, 2.0), key_spread=0.1)),
            Case("autocast", inputs(1, 9, 2, 32, dtype=torch.float32), dtypes=HALVES, autocast=True),
            Case("loss-scale", inputs(1, 9, 2, 32), dtypes=(torch.float16,), loss_scale=1024.0),
            _structural("few-tokens-from-a-state", inputs(1, (1, 0, 1, 2, 1), 2, 128, state=True)),
            _large("model-sized", inputs(2, 500, 16, 128)),
            _large("model-sized-grouped", inputs(1, _RAGGED, 8, 128, group=2, state=True), dtypes=(torch.bfloat16,)),
            _large("model-sized-narrow", inputs(1, _RAGGED, 4, 64, rates=(0.0, 2.0)), dtypes=(torch.bfloat16,)),
            _large("model-sized-olmo", inputs(1, _RAGGED, 4, 96, 192, rates=(0.0, 2.0)), dtypes=(torch.bfloat16,)),
            _large("model-sized-widest", inputs(1, _RAGGED, 2, 256), dtypes=(torch.bfloat16,)),
        ),
        sample=lambda draw, tokens: inputs(1, two_lengths(tokens), 2, 32, 16, group=2)(draw),
        bad_arguments=(
            ("q", lambda given: given["q"][0]),
            ("q", lambda given: given["q"][:, 1:]),
            ("q", lambda given: given["q"].repeat(1, 1, 3, 1)),
            ("q", lambda given: given["q"].repeat(1, 1, 1, 9)),
            ("k", lambda given: given["k"][..., 1:]),
            ("k", lambda given: given["k"].float()),
            ("v", lambda given: given["v"][..., :0]),
            ("g", lambda given: given["g"][..., None]),
            ("beta", lambda given: given["beta"][..., 1:]),
            ("scale", lambda _: 0.0),
            ("normalize_qk", lambda _: 1),
            ("initial_state", lambda given: given["q"].new_zeros(2, 2, 16, 32)),
            *_BAD_BOUNDS,
        ),
        workloads=(
            _delta_workload((4, 2048, 16, 128), *_DELTA_BYTES),
            _delta_workload((1, 16384, 16, 128), *_DELTA_BYTES),
        ),
        peers={"fla": _fla},
    ),
    Spec(
        op.mamba2_scan,
        reference.mamba2_scan,
        cases=(
            Case("rows", mamba2_inputs(2, 70, 1, 32, skip=False), quick=True),
            _cramped("grouped-with-state", mamba2_inputs(1, (37, 0, 1), 3, 32, 24, group=3, state=True), quick=True),
            _structural("odd-widths", mamba2_inputs(1, 21, 2, 5, 37, state=True)),
            _numeric("steep-decay", mamba2_inputs(1, 70, 1, 16, gates=_STEEP)),
            _numeric("no-decay", mamba2_inputs(1, 140, 1, 16, gates=_GENTLE, skip=False)),
            Case("autocast", mamba2_inputs(1, 9, 2, 32, dtype=torch.float32), dtypes=HALVES, autocast=True),
            _large("model-sized", mamba2_inputs(1, _RAGGED, 32, 128, 64, group=16), dtypes=HALVES),
            _large("model-sized-widest", mamba2_inputs(2, 500, 8, 256, 128, group=4), dtypes=(torch.bfloat16,)),
        ),
        sample=lambda draw, tokens: mamba2_inputs(1, two_lengths(tokens), 2, 32, 16, group=2, skip=False)(draw),
        bad_arguments=(
            ("x", lambda given: given["x"][0]),
            ("dt", lambda given: given["dt"][:, 1:]),
            ("A", lambda given: given["A"][:, None]),
            ("B", lambda given: given["B"].repeat(1, 1, 3, 1)),
            ("B", lambda given: given["B"].float()),
            ("C", lambda given: given["C"][..., 1:]),
            ("D", lambda given: given["A"][1:]),
            ("initial_state", lambda given: given["x"].new_zeros(2, 2, 32, 16)),
            *_BAD_BOUNDS,
        ),
        workloads=(
            _workload(
                "{} x {}, {} heads in groups of 8, state {} x {}",
                partial(mamba2_inputs, group=8),
                (4, 2048, 64, 128, 64),
                *("dt", "B", "C", "x"),
            ),
        ),
    ),
)
