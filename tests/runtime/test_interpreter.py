"""Arithmetic under the mended interpreter, or on a GPU, against PyTorch's."""

import pytest
import torch
import triton
import triton.language as tl

import tigon.runtime.triton_utils  # noqa: F401 (mends the interpreter)
from tigon.runtime.device import limits


@triton.jit
def _bf16_steps(wide, narrow, rounded, arithmetic, less, matmul, repeats):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(wide + at).to(tl.bfloat16), tl.load(narrow + at)
    tl.store(rounded + at, x)
    tl.store(arithmetic + at, -x * y)
    tl.store(less + at, x < y)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(repeats):
        total = tl.dot(y, y, total)
    tl.store(matmul + at, total)


def test_bf16_casts_arithmetic_and_matmuls_are_pytorchs(device):
    generator = torch.Generator().manual_seed(0)
    wide = (4 * torch.randn(16, 16, generator=generator)).to(device)
    narrow = torch.randint(-9, 9, (16, 16), generator=generator).to(device, torch.bfloat16)  # so that sums are exact
    rounded, arithmetic, matmul = torch.empty_like(narrow), torch.empty_like(narrow), torch.empty_like(wide)
    less = torch.empty_like(wide, dtype=torch.bool)
    _bf16_steps[(1,)](wide, narrow, rounded, arithmetic, less, matmul, 3)
    assert torch.equal(rounded, wide.bfloat16())
    assert torch.equal(arithmetic, -rounded * narrow)
    assert torch.equal(less, rounded < narrow)
    assert torch.equal(matmul, 3 * narrow.float() @ narrow.float())


@triton.jit
def _convert(source, out, count, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.load(source + at, at < count, 0.0).to(out.dtype.element_ty), at < count)


@triton.jit
def _matmul(left, right, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(left + at), tl.load(right + at), max_num_imprecise_acc=0))


@pytest.fixture(params=[torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def fp8(request, device):
    if device.type != "cpu" and limits(device).fp8 != request.param:
        pytest.skip("another vendor's type")
    return request.param


def converted(x, dtype, device):
    out = torch.empty_like(x, dtype=dtype, device=device)
    _convert[(1,)](x.to(device), out, len(x), 2048)
    return out.cpu()


def assert_same(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fp8_widens_exactly_and_rounds_to_nearest_even_within_its_range(fp8, wide, device):
    every = torch.arange(256, dtype=torch.uint8).view(fp8)
    finite = every.float()[every.float().isfinite()].unique()
    assert_same(converted(finite.to(fp8), wide, device), finite)
    assert_same(converted(every, torch.float32, device), every)

    ties, nudge, largest = (finite[1:] + finite[:-1]) / 2, torch.finfo(wide).eps, torch.finfo(fp8).max
    within = torch.cat([finite, ties, ties * (1 + nudge), ties * (1 - nudge)]).to(wide)
    assert_same(converted(within, fp8, device), within.to(fp8))
    beyond = torch.tensor([1.1 * largest, -6e4, torch.inf, -torch.inf, torch.nan], dtype=wide)
    assert_same(converted(beyond, fp8, device), torch.tensor([largest, -largest, largest, -largest, torch.nan]))


def test_fp8_matmuls_are_exact(fp8, device):
    draws = torch.randint(-8, 9, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    left, right = (draws[0] / 512).to(fp8), (draws[1] * 4.0).to(fp8)  # subnormals on the left; the sums are exact
    out = torch.empty(32, 32, device=device)
    _matmul[(1,)](left.to(device), right.to(device), out)
    assert_same(out.cpu(), left.float() @ right.float())


@triton.jit
def _store_if_positive(flag, out):
    at = tl.arange(0, 4)
    tl.store(out + at, 1.0, (at < 3) & (tl.load(flag) > 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("flag", [0, 2])
def test_a_comparison_of_scalars_broadcasts_as_a_mask(flag, dtype, device):
    out = torch.zeros(4, device=device)
    _store_if_positive[(1,)](torch.tensor([flag], dtype=dtype, device=device), out)
    assert out.tolist() == [flag > 0] * 3 + [0]


@triton.jit
def _every_operator(left, right, out, INTEGERS: tl.constexpr):
    """Each operand is broadcast along the other's axis, and `out` has a [4, 4] block for each result."""
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    x, y, out = tl.load(left + row), tl.load(right + column), out + (row * 4 + column)
    tl.store(out, x + y)
    tl.store(out + 16, x - y)
    tl.store(out + 32, (3 - x) * y)
    tl.store(out + 48, x * 0.5 + y / 4)
    tl.store(out + 64, (x == y) | ((x < y) & (y != 2)))
    tl.store(out + 80, (x >= 2) & (y <= 2.5) & (x > y))
    tl.store(out + 112 + tl.full((4, 4), -16, tl.int32), x.to(tl.int32) + y.to(tl.float32))
    if INTEGERS:
        tl.store(out + 112, x // y)
        tl.store(out + 128, x % y)


@pytest.mark.parametrize("left", [torch.int32, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("right", [torch.int32, torch.int64, torch.float32], ids=str)
def test_operators_promote_and_round_as_pytorchs(left, right, device):
    integers = torch.float32 not in (left, right)
    for values in ([-7, 0, 2, 2**24 + 1], [5, -1, 2**24, -9]):  # the second launch finds its types known
        x, y = torch.tensor(values).to(left)[:, None], torch.tensor([-2, 2, 4, 2**24]).to(right)
        expected = [x + y, x - y, (3 - x) * y, x * 0.5 + y / 4, (x == y) | ((x < y) & (y != 2))]
        expected += [(x >= 2) & (y <= 2.5) & (x > y), x.int() + y.float()]
        expected += [x.div(y, rounding_mode="trunc"), x.fmod(y)] if integers else []
        out = torch.empty(len(expected), 4, 4, dtype=torch.float64, device=device)
        _every_operator[(1,)](x.to(device), y.to(device), out, integers)
        assert out.tolist() == [each.double().tolist() for each in expected]


@triton.jit
def _add_to_range(out, NUMBER: tl.constexpr, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.arange(0, SIZE) + NUMBER)


@pytest.mark.parametrize(("number", "size", "message"), [(2**40, 4, "out of range"), (1, 8, "(?i)cannot")])
def test_a_type_error_is_raised_at_every_launch(number, size, message, device):
    out = torch.empty(4, dtype=torch.int32, device=device)
    for _ in range(2):
        _add_to_range[(1,)](out, 1, 4)
        with pytest.raises(triton.TritonError, match=message):
            _add_to_range[(1,)](out, number, size)
