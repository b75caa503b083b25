"""Compiles the launches of ordinary calls for a GPU that is not there. It needs a process with no interpreter."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tigon.runtime.device import Limits, force_limits, limits
from tigon.runtime.gate import kernels_on_cpu

TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), Limits(108, shared_memory=163 * 1024, exact_product="tf32x3")),
    "sm89": (GPUTarget("cuda", 89, 32), Limits(128, shared_memory=99 * 1024, exact_product="tf32x3")),
    "sm90": (GPUTarget("cuda", 90, 32), dataclasses.replace(limits(torch.device("cpu")), processors=132)),
    "sm100": (GPUTarget("cuda", 100, 32), dataclasses.replace(limits(torch.device("cpu")), processors=148)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Limits(304, warp_size=64)),
}


class _Driver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.backend, self.target.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")


@contextlib.contextmanager
def compiling_for(name):
    """Calls on CPU tensors compile their kernels and run none. Yields the kernels so far, by hash."""
    target, device = TARGETS[name]
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Driver(target))
    JITFunction.run = compile_only
    try:
        with kernels_on_cpu(True), force_limits(**dataclasses.asdict(device)):
            yield compiled
    finally:
        JITFunction.run = launch


def registers_and_stack(kernel):
    """Of an NVIDIA kernel. Stack bytes are spilled registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(int(n) for n in re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
