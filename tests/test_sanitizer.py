"""The quick cases under NVIDIA's compute-sanitizer, which finds stray accesses and races that leave results right."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit"),
]


def run_quick_cases():
    from calls import outputs_and_gradients

    from tigon.ops.spec import Draw, all_specs
    from tigon.runtime.device import default_device, force_limits

    for spec in all_specs().values():
        for case in (case for case in spec.cases if case.quick):
            for dtype in case.dtypes:
                with force_limits(**case.limits):
                    outputs_and_gradients(spec.op, case.build(Draw(dtype, default_device())))


def write_past_the_end():
    import torch

    from tigon.ops.gated import activation, kernels

    x, y = torch.ones(4, 64, device="cuda"), torch.empty(4, 64, device="cuda")
    y.untyped_storage().resize_(y[:3].nbytes)
    kernels.forward(x, x, activation.SILU, False, y)
    torch.cuda.synchronize()


def sanitize(tool, function):
    # Without the caching allocator, each tensor is an allocation whose bounds the sanitizer knows.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        sys.executable,
        __file__,
        function.__name__,
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_quick_cases_are_clean(tool):
    run = sanitize(tool, run_quick_cases)
    assert run.returncode == 0 and "SUMMARY: 0 " in run.stdout, run.stdout[:5000]


def test_a_stray_write_is_found():
    run = sanitize("memcheck", write_past_the_end)
    assert run.returncode and "Invalid __global__ write" in run.stdout, run.stdout[:5000]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
