"""How much memory a device has, and how much training takes."""

import itertools
import os
from collections.abc import Callable

import torch
from torch import nn


def capacity(device: torch.device) -> float:
    """Bytes that a run could take at most."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else float("inf")


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


def peak_bytes(model: nn.Module, work: Callable[[], object]) -> int:
    """The most bytes in tensors at any moment of `work`, the model's weights included."""
    device = next(model.parameters()).device
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        work()
        return torch.accelerator.max_memory_allocated(device)

    # The process's resident size would carry one run's heap into the next, so replay the allocator's events.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=weight_bytes(model)))
