"""Runs pytest on every rank under torchrun: `launch.py DEVICE BACKEND RANKS EXPRESSION [RANKS EXPRESSION ...]`.

Imports cost more than the checks. So on the CPU they are made once, here, and the ranks are forked.
"""

import importlib
import os
import sys
from pathlib import Path

import pytest
from torch.distributed.run import main as torchrun

HEAVY = ("torch._dynamo", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama")


def launch(device, backend, *runs):
    os.environ.update(RANKS_DEVICE=device, RANKS_BACKEND=backend, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        for name in HEAVY:
            importlib.import_module(name)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    start = f"--start-method={'fork' if device == 'cpu' else 'spawn'}"
    for ranks, expression in zip(runs[::2], runs[1::2], strict=True):
        print(f"Starting {ranks} ranks on {device} with {backend}, for: {expression}", flush=True)
        torchrun([*loopback, start, f"--nproc-per-node={ranks}", "--run-path", __file__, expression])


def check(expression):
    """The first failure ends the run, since the other ranks would wait for this one."""
    files = sorted(str(file) for file in Path(__file__).parent.glob("ranks_*.py"))
    options = ["-k", expression, "-x", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    options += ["-v", "--durations=5"] if os.environ["RANK"] == "0" else ["-qq"]
    if os.environ["RANKS_DEVICE"] != "cpu":  # a stack trace tells a slow compiler from a collective that waits
        options += ["-o", "faulthandler_timeout=45"]
    if code := pytest.main([*files, *options]):
        raise RuntimeError(f"pytest ended with {code!r}")


if __name__ == "__main__":
    (check if "RANKS_DEVICE" in os.environ else launch)(*sys.argv[1:])
