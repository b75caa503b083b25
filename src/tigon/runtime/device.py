"""Queries a device: its limits, from which every launch setting is computed, and its state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tigon.runtime import replay
from tigon.runtime.hardware import ACCELERATORS, DEVICES, Limits, amd_row, nvidia_row
from tigon.runtime.modes import run_while_compiling

# Limits for tests, so small that inputs of a few thousand elements reach every path that spans several blocks.
CRAMPED: dict[str, Any] = {
    "processors": 2,
    "max_block": 64,
    "bare_block": 64,
    "matmul_tile": (16, 32, 16),
    "logit_tile": (64, 128),
    "many_classes": 64,
}

_forced: dict[str, Any] = {}
changes = 0  # counts entries to and exits from `force_limits`; caches of launch settings have it in their keys


def limits(device: torch.device) -> Limits:
    """The device's `Limits`, with any overrides from `force_limits`."""
    found = _read_limits(device)
    return dataclasses.replace(found, **_forced) if _forced else found


def has_kernels(device: torch.device) -> bool:
    """`limits(device).kernels`, in a form that `torch.compile` can trace and guard."""
    return _forced["kernels"] if "kernels" in _forced else _reports_kernels(device)


@run_while_compiling
def _reports_kernels(device: torch.device) -> bool:
    return _read_limits(device).kernels


@contextlib.contextmanager
def force_limits(**fields: Any) -> Iterator[None]:
    """Override fields of `Limits` for every device, and for every thread, since backward has its own."""
    global _forced, changes
    before, _forced, changes = _forced, {**_forced, **fields}, changes + 1
    replay.forget()
    try:
        yield
    finally:
        _forced, changes = before, changes + 1
        replay.forget()


@functools.cache
def _read_limits(device: torch.device) -> Limits:
    """The nearest row of `DEVICES`, updated with the properties that the device reports."""
    if device.type not in ACCELERATORS:  # the interpreter takes an H100's paths, and PyTorch code reads only sizes
        row = dataclasses.replace(DEVICES["sm90"], processors=4, dependent_launch=False)
        return dataclasses.replace(row, worth_rebuilding=0, worth_unpadding=0)
    found: Any = torch.get_device_module(device.type).get_device_properties(device)
    if device.type == "npu":
        row = DEVICES["ascend"]
        return dataclasses.replace(row, processors=getattr(found, "vector_core_num", row.processors))
    if device.type == "xpu":
        threads = min(found.max_work_group_size, DEVICES["xpu"].max_threads)
        return dataclasses.replace(DEVICES["xpu"], processors=found.gpu_subslice_count, max_threads=threads)
    if torch.version.hip:
        row = amd_row(found.gcnArchName.partition(":")[0])
        return dataclasses.replace(row, processors=found.multi_processor_count, warp_size=found.warp_size)
    shared_memory = found.shared_memory_per_block_optin
    row = nvidia_row(found.major, found.minor, shared_memory)
    scaled_blocks = found.major == 9 and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
    return dataclasses.replace(
        row, processors=found.multi_processor_count, shared_memory=shared_memory, scaled_blocks=scaled_blocks
    )


def default_device() -> torch.device:
    """The current accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that the host cannot read a result."""
    if device.type != "cuda":
        return False
    if device.index == torch.accelerator.current_device_index():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def fp32_matmul(device: torch.device) -> str:
    """The `input_precision` of `tl.dot` for fp32: TF32 if the user allows it in PyTorch, else fp32's accuracy."""
    if device.type == "cuda" and not torch.version.hip and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return limits(device).exact_matmul


def read_later(value: Tensor) -> Callable[[], int]:
    """Starts copying an integer to the host. The function returned waits for that copy, but not for later work."""
    if value.is_cpu:
        return lambda: int(value)
    copy, arrived = value.to("cpu", non_blocking=True), torch.Event(value.device)
    arrived.record(torch.accelerator.current_stream(value.device))

    def wait() -> int:
        arrived.synchronize()
        return int(copy)

    return wait
