"""Describes the machine and its libraries, for bug reports and stored measurements."""

import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

from tigon import __version__
from tigon.runtime import dispatch
from tigon.runtime.device import default_device

_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")  # these overrule the precision flags


def describe_environment() -> dict[str, Any]:
    """The device, driver and library versions and matmul precision flags, as JSON values. None means absent."""
    matmul = torch.backends.cuda.matmul
    return {
        **_describe_device(default_device()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "tigon": __version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": _triton_version(),
        "numpy": _installed_version("numpy"),
        "transformers": _installed_version("transformers"),
        "interpreter": dispatch.INTERPRETED,
        "fp32_precision": matmul.fp32_precision,
        "allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "allow_fp16_accumulation": matmul.allow_fp16_accumulation,
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _describe_device(device: torch.device) -> dict[str, Any]:
    name, architecture, memory, driver = device.type, platform.machine(), None, None
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        name, architecture, memory, driver = xpu.name, xpu.version, xpu.total_memory, xpu.driver_version
    elif device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        name, memory = found.name, found.total_memory
        architecture = found.gcnArchName if torch.version.hip else f"sm{found.major}{found.minor}"
        driver = _amd_driver() if torch.version.hip else _nvidia_driver()
    return {"device": name, "architecture": architecture, "device_memory": memory, "driver": driver}


def _nvidia_driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=10).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def _amd_driver() -> str | None:
    file = Path("/sys/module/amdgpu/version")
    return file.read_text().strip() if file.is_file() else None


def _triton_version() -> str | None:
    # Each vendor's build has a distribution name of its own, so ask the module.
    return importlib.import_module("triton").__version__ if dispatch.HAS_TRITON else None


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
