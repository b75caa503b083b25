"""Runs a module of cases under torchrun, on the loopback interface."""

import gc
import importlib.util
import os
import socket
import subprocess
import sys

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "DS_ACCELERATOR": "cpu"}


def assert_no_rank_fails(arguments, folder, ranks, environment):
    """`arguments` are the module and its own. Each rank writes its failures to a file in `folder`."""
    settings = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    settings |= {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "stacks.launching", str(ranks), *arguments, folder]
    result = subprocess.run(command, env=os.environ | settings | environment, capture_output=True, text=True)
    failures = [file.read_text() for file in folder.glob("failures*.txt")]
    assert not any(failures), "\n".join(set(failures))
    assert result.returncode == 0 and len(failures) == ranks, result.stderr[-6000:]


def launch(ranks, module, *arguments):
    """Imports take as long as the cases. So on the CPU they are made once, here, and the ranks are forked."""
    from torch.distributed.run import main as torchrun

    program = ["-m", module]
    if ON_CPU.items() <= os.environ.items():
        for name in ("peft", "transformers.trainer", "torch.distributed.fsdp"):
            importlib.import_module(name)
        gc.freeze()  # or each collection that a trainer asks for would walk them all
        program = ["--start-method=fork", "--run-path", importlib.util.find_spec(module).origin]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun([*loopback, f"--nproc-per-node={ranks}", *program, *arguments])


if __name__ == "__main__":
    launch(*sys.argv[1:])
