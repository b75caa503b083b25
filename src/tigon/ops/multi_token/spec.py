"""Multi-token attention's cases, workloads and peers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.ops.multi_token import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload, liger_peer, passes
from tigon.runtime.device import CRAMPED


def inputs(
    batch: int, heads: int, length: int, weight: tuple[int, int, int, int], *, bias: bool = True,
    dtype: torch.dtype | None = None, **options: Any,
) -> Callable[[Draw], Arguments]:  # fmt: skip
    """`weight` is its shape, from which the groups follow."""

    def build(draw: Draw) -> Arguments:
        scores = draw.normal(batch, heads, length, length, scale=2.0, dtype=dtype, grad=False)
        if options.get("sparse"):  # multiples of 3/16 never sum to 1, so none lies at sparsemax's threshold
            scores = (scores * (16 / 3)).round() * (3 / 16)
        return {
            "scores": scores.requires_grad_(),
            "weight": draw.normal(*weight, scale=math.prod(weight[1:]) ** -0.5, dtype=dtype),
            "bias": draw.normal(weight[0], scale=0.1, dtype=dtype) if bias else None,
            "groups": heads // weight[1],
        } | options

    return build


def _padded_on_the_left(sparse: bool) -> Callable[[Draw], Arguments]:
    """The first three queries see no key."""

    def build(draw: Draw) -> Arguments:
        given = inputs(1, 2, 9, (2, 2, 3, 3), padding=1, sparse=sparse)(draw)
        given["scores"].detach()[..., :3] = -torch.inf
        return given

    return build


def _square_kernel(batch: int, heads: int, length: int, size: int, depthwise: bool) -> Callable[[Draw], Arguments]:
    return inputs(batch, heads, length, (heads, 1 if depthwise else heads, size, size), padding=size // 2)


def _workload(*shape: int, depthwise: bool) -> Workload:
    """Each pass reads and writes the matrices once, and backward also reads the softmax."""
    label = "{} x {} heads x {}, kernel {}" + (", depthwise" if depthwise else "")
    return Workload(label, partial(_square_kernel, depthwise=depthwise), shape, passes(2, 3, "scores"), varies=2)


def _liger() -> Callable[..., Any]:
    function = liger_peer("multi_token_attention")
    return lambda scores, weight, bias, groups, padding: function(
        scores=scores, weight=weight, bias=bias, stride=1, padding=padding, dilation=1, groups=groups
    )


_structural = partial(Case, dtypes=(torch.bfloat16,))  # what these reach does not depend on the dtype

SPECS = (
    Spec(
        op.multi_token_attention,
        reference.multi_token_attention,
        cases=(
            Case("softmax", inputs(2, 2, 19, (3, 2, 3, 3), padding=1), quick=True),
            Case("sparsemax", inputs(1, 2, 19, (2, 1, 2, 5), padding=(1, 2), sparse=True), quick=True),
            _structural("many-blocks", inputs(1, 1, 21, (1, 1, 3, 3), padding=1), limits=CRAMPED | {"bare_block": 16}),
            _structural("no-padding", inputs(1, 4, 12, (2, 2, 3, 3), bias=False)),
            _structural("many-heads", inputs(1, 17, 5, (18, 17, 2, 2), padding=1), limits=CRAMPED),
            _structural("dilated", inputs(1, 2, 14, (6, 1, 3, 2), padding=2, dilation=(2, 3))),
            _structural("strided-and-dilated", inputs(1, 2, 14, (2, 2, 3, 2), stride=2, padding=2, dilation=(2, 3))),
            _structural("padding-past-the-kernel", inputs(1, 2, 7, (2, 2, 2, 2), padding=3)),
            _structural("empty-rows", _padded_on_the_left(sparse=False)),
            _structural("empty-rows-sparsemax", _padded_on_the_left(sparse=True)),
            _structural("autocast", inputs(1, 2, 9, (2, 2, 3, 3), padding=1, dtype=torch.float32), autocast=True),
            Case("model-sized", inputs(2, 8, 1024, (8, 1, 6, 11), padding=(3, 5)), large=True),
            Case("model-sized-dense", inputs(1, 16, 1024, (16, 16, 3, 3), padding=1), large=True),
            _structural("model-sized-odd", inputs(1, 24, 515, (24, 24, 3, 5), padding=(1, 2)), large=True),
            _structural("model-sized-sparsemax", inputs(2, 8, 1001, (8, 8, 3, 3), padding=1, sparse=True), large=True),
        ),
        # The length is the softmax's width, which its kernels are compiled for. So the count goes to the batch.
        sample=lambda draw, count: inputs(count, 2, 8, (2, 1, 3, 3), padding=1)(draw),
        bad_arguments=(
            ("scores", lambda given: given["scores"][0]),
            ("scores", lambda given: given["scores"][..., 1:]),
            ("weight", lambda given: given["weight"][0]),
            ("weight", lambda given: given["weight"][:1]),
            ("weight", lambda given: given["weight"].repeat(1, 2, 1, 1)),
            ("weight", lambda given: given["weight"].float()),
            ("bias", lambda given: given["bias"][1:]),
            ("stride", lambda _: 0),
            ("padding", lambda _: "same"),
            ("padding", lambda _: (1, -1)),
            ("dilation", lambda _: (1, 1, 1)),
            ("groups", lambda _: 3),
            ("sparse", lambda _: 1),
        ),
        workloads=(
            _workload(2, 16, 2048, 3, depthwise=False),
            _workload(2, 16, 2048, 5, depthwise=True),
            _workload(2, 4, 1024, 3, depthwise=False),
        ),
        peers={"Liger": _liger},
    ),
)
