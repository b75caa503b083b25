"""bf16 under the mended interpreter, or on a GPU, against PyTorch's."""

import torch
import triton
import triton.language as tl

import tigon.runtime.pieces  # noqa: F401 (mends the interpreter)


@triton.jit
def _bf16_steps(wide, narrow, rounded, arithmetic, less, product, repeats):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(wide + at).to(tl.bfloat16), tl.load(narrow + at)
    tl.store(rounded + at, x)
    tl.store(arithmetic + at, -x * y)
    tl.store(less + at, x < y)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(repeats):
        total = tl.dot(y, y, total)
    tl.store(product + at, total)


def test_bf16_casts_arithmetic_and_products_are_pytorchs(device):
    generator = torch.Generator().manual_seed(0)
    wide = (4 * torch.randn(16, 16, generator=generator)).to(device)
    narrow = torch.randint(-9, 9, (16, 16), generator=generator).to(device, torch.bfloat16)  # so that sums are exact
    rounded, arithmetic, product = torch.empty_like(narrow), torch.empty_like(narrow), torch.empty_like(wide)
    less = torch.empty_like(wide, dtype=torch.bool)
    _bf16_steps[(1,)](wide, narrow, rounded, arithmetic, less, product, 3)
    assert torch.equal(rounded, wide.bfloat16())
    assert torch.equal(arithmetic, -rounded * narrow)
    assert torch.equal(less, rounded < narrow)
    assert torch.equal(product, 3 * narrow.float() @ narrow.float())
