"""Every op's real launches, compiled for GPUs with none present. Each target gets a process with no interpreter."""

import json
import os
import subprocess
import sys

import pytest


def compile_everything(target):
    """What each op compiled at first, and how many kernels further token counts added."""
    import torch
    from calls import outputs_and_gradients
    from cross_compile import compiling_for

    from tigon.ops.spec import Draw, all_specs
    from tigon.runtime.device import force_limits

    found = {}
    with compiling_for(target) as compiled, force_limits(logit_tile=(256, 512), many_classes=0):
        for name, spec in all_specs().items():
            before = len(compiled)
            outputs_and_gradients(spec.op, spec.sample(Draw(torch.bfloat16, torch.device("cpu")), 37))
            first = list(compiled.values())[before:]
            for tokens in (1, 16, 1000, 4096):  # the last two take a linear loss to another schedule
                outputs_and_gradients(spec.op, spec.sample(Draw(torch.bfloat16, torch.device("cpu")), tokens))
            found[name] = {
                "later": [kernel.name for kernel in list(compiled.values())[before + len(first) :]],
                "shared": max(kernel.metadata.shared for kernel in first),
                "matrix_units": any(
                    "mma" in k.asm.get("ptx", "") or "v_mfma" in k.asm.get("amdgcn", "") for k in first
                ),
            }
        for width in (1, 2, 8192):  # the norm's backward fills shared memory with loads that run ahead
            given = {"x": torch.zeros(5, width, requires_grad=True), "weight": torch.ones(width, requires_grad=True)}
            before = len(compiled)
            outputs_and_gradients(all_specs()["rms_norm"].op, given)
            shared = [kernel.metadata.shared for kernel in list(compiled.values())[before:]]
            found["rms_norm"]["shared"] = max(found["rms_norm"]["shared"], *shared)
    return found


@pytest.mark.parametrize("target", ["sm89", "sm90", "gfx942"])
def test_ops_compile_once_and_fit(target):
    from cross_compile import TARGETS

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, __file__, target], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    for name, found in json.loads(run.stdout).items():
        assert found["later"] == [], f"a new token count compiled more for {name}"
        assert found["shared"] <= TARGETS[target][1].shared_memory, name
        assert found["matrix_units"] == name.startswith("linear_"), name


if __name__ == "__main__":
    print(json.dumps(compile_everything(sys.argv[1])))
