"""Facts about devices, from which every launch setting is computed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a device allows, and how much work keeps it busy."""

    processors: int
    warp_size: int = 32
    shared_memory: int = 64 * 1024
    descriptors: bool = False  # tiles can be moved by a copy engine, through tensor descriptors
    rivals_library: bool = False  # a Triton product with descriptors is as fast as the vendor's
    dependent_launch: bool = False  # a kernel can start while the one before it ends, and wait for it inside
    fp8: torch.dtype | None = None  # the e4m3 type of its matrix units
    exact_product: str = "ieee"  # the fastest `input_precision` of `tl.dot` that is as accurate as fp32
    max_block: int = 16384  # elements of a row that one program holds at a time
    product_tile: tuple[int, int, int] = (128, 128, 64)  # rows, columns and depth of one 16-bit matrix step
    logit_tile: tuple[int, int] = (8192, 8192)  # tokens and classes of the least block worth a matrix product
    worth_rebuilding: int = 2**22  # bytes of an activation; below that, the host's time for a launch is dearer
    many_classes: int = 8192  # from here on, a pass over the logits costs more than a few over the hidden states


# So tight that inputs of a few thousand elements take every path that spans blocks.
CRAMPED: dict[str, Any] = {
    "processors": 2,
    "max_block": 64,
    "product_tile": (16, 32, 16),
    "logit_tile": (64, 128),
    "many_classes": 64,
}

_forced: dict[str, Any] = {}


def limits(device: torch.device) -> Limits:
    found = _read_limits(device)
    return dataclasses.replace(found, **_forced) if _forced else found


@contextlib.contextmanager
def force_limits(**fields: Any) -> Iterator[None]:
    """Override fields of `Limits` for every device, and for every thread, since backward has its own."""
    global _forced
    before, _forced = _forced, {**_forced, **fields}
    try:
        yield
    finally:
        _forced = before


@functools.cache
def _read_limits(device: torch.device) -> Limits:
    if device.type == "cpu":  # the interpreter, which takes an H100's paths
        return Limits(
            processors=4,
            shared_memory=227 * 1024,
            descriptors=True,
            rivals_library=True,
            fp8=torch.float8_e4m3fn,
            worth_rebuilding=0,
            exact_product="tf32x3",
            product_tile=(128, 256, 64),
        )
    if device.type == "xpu":
        return Limits(processors=torch.xpu.get_device_properties(device).gpu_subslice_count, max_block=4096)
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        fp8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}.get(found.gcnArchName.partition(":")[0])
        return Limits(processors=found.multi_processor_count, warp_size=found.warp_size, fp8=fp8)
    shared_memory = found.shared_memory_per_block_optin
    roomy = found.major >= 9 and shared_memory >= 200 * 1024
    return Limits(
        processors=found.multi_processor_count,
        shared_memory=shared_memory,
        descriptors=roomy,
        rivals_library=roomy and found.major == 9,
        dependent_launch=found.major == 9,
        fp8=torch.float8_e4m3fn if (found.major, found.minor) >= (8, 9) else None,
        exact_product="tf32x3" if found.major >= 8 else "ieee",
        product_tile=(128, 256, 64) if roomy else (128, 128, 64),
    )


def default_device() -> torch.device:
    """The current accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded in a graph, where the host cannot read a result."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def fp32_product(device: torch.device) -> str:
    """How `tl.dot` takes fp32 operands: as TF32 if the user allows PyTorch that, and else with fp32's accuracy."""
    if device.type == "cuda" and not torch.version.hip and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return limits(device).exact_product


def read_later(value: Tensor) -> Callable[[], int]:
    """Starts an integer on its way to the host. The call returned waits for it, but not for work queued meanwhile."""
    if value.is_cpu:
        return lambda: int(value)
    copy, arrived = value.to("cpu", non_blocking=True), torch.Event(value.device)
    arrived.record(torch.accelerator.current_stream(value.device))

    def wait() -> int:
        arrived.synchronize()
        return int(copy)

    return wait
