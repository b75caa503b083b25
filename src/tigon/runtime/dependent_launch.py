"""Lets a short kernel start while the one before it ends, where `Limits.dependent_launch` allows.

A kernel launched so must neither load nor store before `wait_for_previous`. It is then right after any kernel, whether
or not that knows of this. With `OVERLAP` off, all of these do nothing and launches run one after another.
"""

import triton
import triton.language as tl

from tigon.runtime.device import Limits


def pdl_options(device: Limits) -> dict[str, bool]:
    """The launch options. Other vendors' back ends refuse the very name."""
    return {"launch_pdl": True} if device.dependent_launch else {}


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    """The next kernel, if it is launched to overlap, starts once every program has come here."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses, OVERLAP: tl.constexpr):
    """Brings these lines into the L2 cache. Every store goes through that cache, so this is safe before the wait."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)
