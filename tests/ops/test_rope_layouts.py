"""The rotary layouts that only `patch` asks for. The contract test has the two that `tigon.rope` offers."""

import pytest
import torch

from tigon.ops.rope import op, reference
from tigon.ops.rope.reference import Layout
from tigon.ops.spec import Draw
from tigon.runtime.device import CRAMPED, force_limits
from tigon.testing import assert_accurate

LAYOUTS = {
    "halves-by-pair": Layout(column_per_pair=True),
    "halves-trailing": Layout(trailing=True),
    "interleaved-by-pair": Layout(True, True, column_per_pair=True),
    "interleaved-trailing": Layout(True, True, trailing=True),
    "interleaved-by-pair-trailing": Layout(True, True, column_per_pair=True, trailing=True),
    "to-halves": Layout(interleaved_input=True),
    "to-halves-by-pair": Layout(interleaved_input=True, column_per_pair=True),
    "to-interleaved": Layout(interleaved_output=True),
}


def inputs(draw, layout, channels, turning, tables):
    q, k = (draw.normal(2, 2, heads, channels).transpose(1, 2) for heads in (3, 1))
    cos, sin = (draw.normal(tables, 2, turning // 2 if layout.column_per_pair else turning) for _ in range(2))
    return q, k, cos, sin


def fused_and_plain(layout, prepare=lambda table: table):
    def fused(q, k, cos, sin):
        return [y for y in op.rotate(q, k, prepare(cos), prepare(sin), layout, True) if y is not None]

    def plain(q, k, cos, sin):
        return [reference.rotate(x, prepare(cos), prepare(sin), layout) for x in (q, k) if x is not None]

    return fused, plain


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_with_learned_tables(layout, device):
    assert_accurate(*fused_and_plain(layout), *inputs(Draw(torch.bfloat16, device), layout, 64, 48, tables=2))
    with force_limits(**CRAMPED):
        assert_accurate(*fused_and_plain(layout), *inputs(Draw(torch.float32, device), layout, 211, 140, tables=1))


def test_half_of_a_wider_table_is_read_in_place(device):
    q, k, cos, sin = inputs(Draw(torch.float32, device), Layout(), 32, 32, tables=2)
    assert_accurate(*fused_and_plain(LAYOUTS["to-halves-by-pair"], lambda table: table[..., 16:]), q, k, cos, sin)


def test_one_tensor_alone_compiles(device):
    layout = LAYOUTS["to-halves-by-pair"]
    fused, plain = fused_and_plain(layout)
    q, _, cos, sin = inputs(Draw(torch.float32, device), layout, 32, 16, tables=1)
    assert_accurate(torch.compile(fused, fullgraph=True, backend="aot_eager"), plain, q, None, cos, sin)
