"""`liger_kernel.utils`, and its report of the environment."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version

from tigon.compat.liger.missing import placeholder
from tigon.runtime.device import default_device
from tigon.runtime.environment import describe_environment

__all__ = [
    "PEFT_AVAILABLE",
    "get_total_gpu_memory",
    "infer_comm_backend",
    "infer_device",
    "infer_device_arch",
    "is_npu_available",
    "is_peft_available",
    "print_env_report",
    "transformers_version_dispatch",
]

PEFT_AVAILABLE = find_spec("peft") is not None
infer_device_arch = placeholder("infer_device_arch", "Liger's names for generations of GPUs")


def is_peft_available() -> bool:
    return PEFT_AVAILABLE


def infer_device() -> str:
    kind = default_device().type
    return kind if kind in ("cuda", "npu", "xpu") else "cpu"


def is_npu_available() -> bool:
    return infer_device() == "npu"


def infer_comm_backend() -> str:
    return torch.distributed.get_default_backend_for_device(infer_device())


def get_total_gpu_memory() -> int:
    """The first device's memory, in whole GiB."""
    if (kind := infer_device()) == "cpu":
        raise RuntimeError("get_total_gpu_memory needs a GPU, and there is none")
    return torch.get_device_module(kind).get_device_properties(0).total_memory >> 30


def transformers_version_dispatch(
    required_version: str,
    before_fn: Callable[..., Any],
    after_fn: Callable[..., Any],
    before_args: tuple[Any, ...] = (),
    after_args: tuple[Any, ...] = (),
    before_kwargs: dict[str, Any] | None = None,
    after_kwargs: dict[str, Any] | None = None,
) -> Any:
    if Version(import_module("transformers").__version__) < Version(required_version):
        return before_fn(*before_args, **before_kwargs or {})
    return after_fn(*after_args, **after_kwargs or {})


def print_env_report() -> None:
    for name, value in describe_environment().items():
        print(f"{name}: {value}")
