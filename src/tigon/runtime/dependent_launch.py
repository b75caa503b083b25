"""Programmatic dependent launch (PDL): lets a short kernel start while the one before it ends.

A kernel launched with `pdl_options` must neither load nor store before `wait_for_previous`. It is then correct after
any kernel, whether or not that one uses PDL. Pass `Limits.dependent_launch` as `OVERLAP`: where it is False, these
helpers do nothing and launches run one after another.
"""

import triton
import triton.language as tl

from tigon.runtime.device import Limits


def pdl_options(device: Limits) -> dict[str, bool]:
    """Returns the launch options. They are empty without PDL, since other vendors' back ends reject the keyword."""
    return {"launch_pdl": True} if device.dependent_launch else {}


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    """Blocks until the previous kernel has finished and its stores are visible."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    """Lets the next kernel start, if it was launched with PDL, once every program has reached this call."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses, OVERLAP: tl.constexpr):
    """Brings these lines into the L2 cache. Every store goes through that cache, so this is safe before the wait."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)
