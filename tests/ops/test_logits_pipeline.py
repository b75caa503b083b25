"""On Hopper, a small change to an epilogue can make ptxas wait for each wgmma instruction of the matmul before it."""

import os
import re
import subprocess
import sys

import torch


def compile_matmuls():
    import tigon
    from tigon.testing.compiling import launches_for

    def head(classes, dtype):
        return torch.zeros(128, 256, dtype=dtype), torch.zeros(classes, 256, dtype=dtype)

    target, launches = torch.zeros(128, dtype=torch.int64), []
    with launches_for("sm90", launches.append):
        tigon.linear_cross_entropy(*head(8192, torch.float16), target)
        tigon.linear_cross_entropy(*head(8200, torch.bfloat16), target)
        tigon.linear_divergence(*head(8192, torch.bfloat16), *head(8192, torch.bfloat16))
        matmuls = {x.variant: x for x in launches if x.name in ("tigon_logits_matmul", "tigon_divergence_scores")}
        steps = [re.findall(r"HGMMA.*", launch.compile().asm["sass"]) for launch in matmuls.values()]
    # Only the last instruction of a step may signal the barrier that a wait reads.
    assert [["gsb0" in instruction for instruction in step] for step in steps] == [[False, False, False, True]] * 3


def test_no_epilogue_serialises_its_matmul():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    compile_matmuls()
