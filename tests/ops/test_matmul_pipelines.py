"""On Hopper, a small change to an epilogue can make ptxas wait for each wgmma instruction of the matmul before it."""

import os
import re
import subprocess
import sys

import torch


def compile_matmuls():
    import tigon
    from tigon.ops.gated.activation import Activation
    from tigon.ops.linear import kernels
    from tigon.testing.compiling import launches_for

    def head(classes, dtype):
        return torch.zeros(128, 256, dtype=dtype), torch.zeros(classes, 256, dtype=dtype)

    target, launches = torch.zeros(128, dtype=torch.int64), []
    with launches_for("sm90", launches.append):
        tigon.linear_cross_entropy(*head(8192, torch.float16), target)
        tigon.linear_cross_entropy(*head(8200, torch.bfloat16), target)
        tigon.linear_divergence(*head(8192, torch.bfloat16), *head(8192, torch.bfloat16))
        (x, _), (gate, up) = head(1, torch.bfloat16), torch.zeros(2, 256, 256, dtype=torch.bfloat16)
        kernels.forward(x, gate, up, gate.nbytes, Activation(), x, x, x)
        kernels.backward(x, gate, x, x, Activation(), x, x, x)
        matmuls = {x.variant: x for x in launches if "matmul" in x.name or x.name == "tigon_divergence_scores"}
        steps = [re.findall(r"HGMMA.*", launch.compile().asm["sass"]) for launch in matmuls.values()]
    # Only the last instruction of a step may signal the barrier that a wait reads.
    assert [["gsb0" in instruction for instruction in step] for step in steps] == [[False, False, False, True]] * 5


def test_no_epilogue_serialises_its_matmul():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    compile_matmuls()
