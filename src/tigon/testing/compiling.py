"""Compiles the launches of ordinary calls for a GPU that is not there. It needs a process with no interpreter."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tigon.runtime.device import force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.runtime.hardware import DEVICES
from tigon.testing.shape_only import fill_what_the_host_reads

_MATRIX_INSTRUCTION = re.compile(r"\b(wgmma(?=\.mma)|tcgen05\.mma|mma\.sync|v_mfma|v_wmma)")


@dataclasses.dataclass(frozen=True)
class Launch:
    """A launch that has not been compiled."""

    name: str
    arguments: dict[str, Any]
    grid: tuple[int, ...]
    options: dict[str, Any]
    variant: tuple[object, str]  # launches that share it share their machine code
    compile: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Usage:
    """The resources that a compiled kernel uses."""

    warps: int
    registers: int  # of a thread
    spilled_bytes: int  # of a thread
    shared_bytes: int
    has_matmul: bool
    matrix_instructions: str | None
    swizzles: tuple[int, ...] = ()  # the bytes over which wgmma's operands in shared memory are swizzled


class _Driver:
    """Stands in for Triton's driver, so that Triton compiles for `target` with no device."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return repr(self.target)  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


@contextlib.contextmanager
def launches_for(target: str, receive: Callable[[Launch], object]) -> Iterator[None]:
    """Calls on CPU tensors take the target's paths, and hand each launch to `receive` in place of running it."""
    device, run = DEVICES[target], triton.JITFunction.run
    backend, architecture = ("cuda", int(target[2:])) if target.startswith("sm") else ("hip", target)
    driver = _Driver(GPUTarget(backend, architecture, device.warp_size))

    def hand_over(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        def compile_only() -> Any:
            return run(function, *args, grid=grid, warmup=True, **options)

        arguments, specialization, rest = function.device_caches[driver.get_current_device()][-1](*args, **options)
        fill_what_the_host_reads(name := function.fn.__name__, arguments)
        receive(Launch(name, arguments, grid, rest, (function.fn, repr((specialization, rest))), compile_only))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", hand_over),
        kernels_on_cpu(True),
        force_limits(**vars(device)),
    ):
        yield


def usage(kernel: Any) -> Usage:
    if "cubin" in kernel.asm:
        assembly, (registers, spilled) = kernel.asm["ptx"], _nvidia_usage(kernel.asm["cubin"])
    else:
        assembly = kernel.asm["amdgcn"]
        registers, spilled = (
            _number(rf"\.{key}:\s+", assembly) for key in ("vgpr_count", "private_segment_fixed_size")
        )
    matrix = "+".join(sorted(set(_MATRIX_INSTRUCTION.findall(assembly)))) or None
    has_matmul = "tt.dot" in kernel.asm["ttir"]
    return Usage(
        kernel.metadata.num_warps, registers, spilled, kernel.metadata.shared, has_matmul, matrix, _swizzles(kernel)
    )


def _swizzles(kernel: Any) -> tuple[int, ...]:
    code = kernel.asm["ttgir"]
    widths = dict(re.findall(r"(#shared\d*) = #ttg.nvmma_shared<\{swizzlingByteWidth = (\d+)", code))
    layouts = re.findall(r"#shared\d*", " ".join(re.findall(r"warp_group_dot .*", code)))
    return tuple(sorted({int(widths[layout]) for layout in layouts if layout in widths}))


def _nvidia_usage(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return _number("REG:", report), _number("STACK:", report)


def _number(label: str, text: str) -> int:
    return int(re.findall(rf"{label}(\d+)", text)[0])
