"""A remembered launch runs the variant that Triton would have chosen."""

import pytest
import torch
import triton
import triton.language as tl

from tigon.runtime.launch import kernel

pytestmark = pytest.mark.gpu


@kernel(do_not_specialize=["count"])
def _scale(source, stride, factor, out, count, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    values = tl.load(source + at * stride, at < count)
    tl.store(out + at, values if factor is None else values * factor, at < count)


def test_each_kind_of_argument_gets_its_own_variant(device):
    for _ in range(2):  # the second round is served from memory
        for dtype in (torch.float32, torch.bfloat16):
            for offset, stride, factor, count in ((0, 1, 2.0, 512), (1, 1, 2.0, 512), (0, 2, 2, 512), (0, 1, None, 7)):
                source = torch.randn(2000, device=device).to(dtype)[offset::stride]
                out = source.new_zeros(512)
                _scale[(1,)](source, stride, factor, out, count, 512, num_warps=1)
                assert torch.equal(out[:count], source[:count] * (factor or 1)) and not out[count:].any()


def test_a_profiler_sees_every_launch(device):
    x, seen = torch.ones(16, device=device), []
    _scale[(1,)](x, 1, None, x, 16, 16)
    triton.knobs.runtime.launch_enter_hook.add(hook := seen.append)
    try:
        _scale[(1,)](x, 1, None, x, 16, 16)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert len(seen) == 1


def test_a_cpu_tensor_is_still_refused(device):
    x = torch.ones(16, device=device)
    _scale[(1,)](x, 1, None, x, 16, 16)
    with pytest.raises(ValueError, match="cpu tensor"):
        _scale[(1,)](x.cpu(), 1, None, x, 16, 16)
