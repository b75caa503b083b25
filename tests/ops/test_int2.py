"""The int8 x int2 matmul is exact, its packing keeps its layout, and its build for Hopper is the intended one."""

import json
import operator
import os
import re
import subprocess
import sys

import pytest
import torch

from tigon.ops.int2 import reference
from tigon.ops.int2.op import int2_matmul
from tigon.ops.int2.packing import pack_int2, unpack_int2
from tigon.ops.spec import Draw
from tigon.runtime.device import CRAMPED, force_limits


def test_each_quarter_of_k_has_a_field():
    weight = torch.tensor([-1, 0, 0, 1, 1, 2, 2])
    assert pack_int2(weight).tolist() == [0b11_10_01_00, 0b00_11_10_01]
    assert unpack_int2(pack_int2(weight)).tolist() == [*weight.tolist(), -1]


@pytest.mark.parametrize("value", [-2, 3, 2**16])
def test_a_weight_that_does_not_fit_is_refused(value):
    with pytest.raises(ValueError, match=f"^weight has the value {value}; expected integers from -1 to 2"):
        pack_int2(torch.tensor([[0, 1], [value, 2]]))


@pytest.mark.parametrize("limits", [{}, CRAMPED], ids=["own", "cramped"])
@pytest.mark.parametrize(("rows", "k_size", "width"), [(1, 1, 1), (17, 533, 1), (33, 320, 70), (150, 64, 33)])
def test_exact(rows, k_size, width, limits, device):
    draw = Draw(torch.float32, device)
    x, weight = draw.integers(rows, k_size, below=256) - 128, draw.integers(k_size, width, below=4) - 1
    with force_limits(**limits):
        found = int2_matmul(x.to(torch.int8), pack_int2(weight))
    assert found.dtype == torch.int32 and torch.equal(found.cpu().long(), x.cpu() @ weight.cpu())


@pytest.mark.parametrize("function", [int2_matmul, reference.int2_matmul])
def test_a_sum_that_fp32_cannot_hold(function, device):
    k_size = 2**16 + 64
    x, weight = torch.full((1, k_size), -128, dtype=torch.int8, device=device), torch.full((k_size, 1), 2).to(device)
    x[0, 0], weight[0] = 1, 1
    with torch.autocast(device.type):
        assert function(x, pack_int2(weight)).item() == 1 - 256 * (k_size - 1)


def builds_for_hopper():
    from tigon.testing.compiling import launches_for, usage

    launches = []
    with launches_for("sm90", launches.append):
        for rows in (1, 4096):
            int2_matmul(torch.empty(rows, 256, dtype=torch.int8), torch.empty(64, 4096, dtype=torch.uint8))
        return [(usage(kernel := launch.compile()).spilled_bytes, kernel.asm["ptx"]) for launch in launches]


@pytest.fixture(scope="module")
def builds():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def test_hopper_multiplies_integers_from_registers_and_spills_nothing(builds):
    assert [spilled for spilled, _ in builds] == [0, 0]
    for _, ptx in builds:
        # The sums come first, and then a left operand in braces, which is one in registers.
        assert set(re.findall(r"wgmma\.mma_async\S+k32\.(\S+) {[^}]+}, (.)", ptx)) == {("s32.s8.s8", "{")}


def test_the_assembly_unpacks_every_byte(builds):
    """The interpreter takes the portable form, so this evaluates NVIDIA's."""
    steps = {"shr": operator.rshift, "and": operator.and_, "add": operator.add, "xor": operator.xor}
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None].expand(-1, 4)
    packed = torch.cat([every_byte, every_byte.T.reshape(-1, 4)])  # beside itself, and beside others
    results = []
    for block in re.findall(r"shr\.b32 [^;]+;.+;", builds[0][1]):
        words = packed.view(torch.int32).long() & 0xFFFFFFFF
        for name, constant in re.findall(r"(\w+)\.\w32 [^;]+, (\w+);", block):
            words = steps[name](words, int(constant, 0))
        results.append(words.int().view(torch.int8).tolist())
    fields = unpack_int2(packed).view(4, -1, 4).tolist()
    assert all(result in fields for result in results) and all(field in results for field in fields)


if __name__ == "__main__":
    print(json.dumps(builds_for_hopper()))
