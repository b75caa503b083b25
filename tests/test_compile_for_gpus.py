"""Every op's real launches, compiled for GPUs with none present. That takes a process with no interpreter."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tigon
from tigon.runtime.hardware import DEVICES

HOPPER_ONLY = {"tigon_gated_matmul_forward", "tigon_gated_matmul_backward", "tigon_attention_backward_band"}
SHARDED_ONLY = {"tigon_divergence_terms", "tigon_divergence_totals"}  # `ops/test_divergence_stages.py` compiles them
# ptxas before 13.1 can miscompile these. They are as narrow as a rank, and `tigon verify` runs each usual rank at size.
SWIZZLED_IN_TWO_WAYS = {"tigon_lora_up", "tigon_lora_a_gradient", "tigon_lora_b_gradient"}


def python(*words, interpreted):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": str(int(interpreted))}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # the same instructions, sooner
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)


def kernels_in_the_source():
    folder = Path(tigon.__file__).with_name("ops")
    return [
        name for file in folder.rglob("*.py") for name in re.findall(r"(?ms)^@kernel\(.*?^def (\w+)", file.read_text())
    ]


def test_each_kernel_has_a_name_of_its_own_in_a_profile():
    names = kernels_in_the_source()
    assert "tigon_rope" in names and len(set(names)) == len(names)
    assert [name for name in names if not name.startswith("tigon_")] == []


@pytest.mark.parametrize(("target", "matrix"), [("sm90", "wgmma"), ("gfx942", "v_mfma")])
def test_every_op_compiles_and_fits(target, matrix, tmp_path):
    file = tmp_path / "builds.json"
    run = python("-m", "tigon", "verify", "--quick", "--compile-for", target, "--json", file, interpreted=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(file.read_text())
    assert report["passed"] and not report["left_out"] and "fp_fusion" not in run.stderr.lower()
    first = {build["kernel"]: build["usage"] for build in reversed(report["builds"])}
    assert all(used["registers"] > 0 for used in first.values())
    assert first["tigon_logits_matmul"]["matrix_instructions"] == matrix
    assert first.keys() == set(kernels_in_the_source()) - SHARDED_ONLY - (set() if target == "sm90" else HOPPER_ONLY)
    mixed = {build["kernel"] for build in report["builds"] if len(build["usage"]["swizzles"]) > 1}
    assert mixed == (SWIZZLED_IN_TWO_WAYS if target == "sm90" else set())
    calls = [build["call"] for build in report["builds"] if build["kernel"] == "tigon_skinny_matmul"]
    # Both operands in fp8, and the weight alone.
    assert {"batch of 1, weight 4096 x 4096, fp8", "fp8-weight-model-sized"} <= set(calls)


@pytest.mark.parametrize(("target", "matrix"), [("sm86", "mma.sync"), ("gfx1100", "v_wmma")])
def test_the_matmuls_stages_fit_a_small_card_and_one_more_would_not(target, matrix, tmp_path):
    file, ops = tmp_path / "builds.json", ("linear_cross_entropy", "moe")
    run = python("-m", "tigon", "verify", "--quick", "--compile-for", target, "--json", file, *ops, interpreted=False)
    assert run.returncode == 0, run.stdout + run.stderr
    used = {build["kernel"]: build["usage"] for build in json.loads(file.read_text())["builds"]}
    stage, half_a_tile = (128 + 128) * 64 * 2, 128 * 64 * 2
    # Whether the loss's results pass through shared memory is the compiler's choice, so their room stays free.
    for name, reserved in {"tigon_logits_matmul": half_a_tile, "tigon_moe_gate_up_matmul": 0}.items():
        assert used[name]["matrix_instructions"] == matrix
        assert used[name]["shared_bytes"] // stage * stage + reserved + stage >= DEVICES[target].shared_memory, name


def variants_after_the_first_call(target):
    """For each op, the kernels that further token counts would add to those of all ops so far."""
    import torch
    from calls import outputs_and_gradients
    from quick_matmuls import speed_up_matmuls

    from tigon.ops.spec import Draw, all_specs
    from tigon.runtime.checks import MissingDtype
    from tigon.runtime.device import force_limits
    from tigon.testing.compiling import launches_for

    speed_up_matmuls()
    found, seen = {}, {}
    with launches_for(target, lambda launch: seen.setdefault(launch.variant, launch.name)):
        for name, spec in all_specs().items():
            with force_limits(logit_tile=(256, 512), many_classes=0), contextlib.suppress(MissingDtype):
                for tokens in (37, 1, 16, 1000, 4096):  # the last two take a linear loss to another schedule
                    if tokens == 1:
                        first = len(seen)
                    outputs_and_gradients(spec.op, spec.sample(Draw(torch.bfloat16, torch.device("cpu")), tokens))
                found[name] = {"first": first, "later": list(seen.values())[first:]}
    return found


def shared_memory_of_norms(target):
    """Their backward fills it with loads that run ahead."""
    import torch

    from tigon.testing.compiling import launches_for

    launches = []
    with launches_for(target, launches.append):
        for width in (1, 2, 8192):
            x, weight = torch.zeros(5, width, requires_grad=True), torch.ones(width, requires_grad=True)
            tigon.rms_norm(x, weight).sum().backward()
        return [launch.compile().metadata.shared for launch in launches if launch.name == "tigon_norm_backward"]


def shared_memory_of_a_head_with_a_bias(target):
    """With Hopper's tile, this form would need more than Blackwell has."""
    from tigon.ops.spec import all_specs
    from tigon.testing.compiling import launches_for
    from tigon.testing.model_calls import model_calls

    launches, (*_, sample) = [], model_calls(all_specs()["linear_policy_loss"])
    with launches_for(target, launches.append):
        sample.run()
        launch = next(x for x in launches if x.name == "tigon_logits_matmul")
        assert launch.arguments["bias"] is not None
        return launch.compile().metadata.shared


def test_a_new_token_count_compiles_nothing_and_the_greediest_kernels_fit():
    """One test, so that parallel workers do not each start the process."""
    run = python(__file__, interpreted=False)
    assert run.returncode == 0, run.stderr
    surveys = json.loads(run.stdout)
    for target, variants in surveys["variants"].items():
        assert variants["linear_cross_entropy"]["first"] > 0
        later = {name: found["later"] for name, found in variants.items() if found["later"]}
        # The one exception: this sample asks for `predicted`, and logits that no longer fit are recomputed without it.
        assert later == {"linear_token_stats": ["tigon_logits_matmul"]}, target
    for target, sizes in surveys["norms"].items():
        assert 0 < max(sizes) <= DEVICES[target].shared_memory, target
    assert 0 < surveys["head"] <= DEVICES["sm100"].shared_memory


if __name__ == "__main__":
    # sm89 takes gfx942's paths with sm90's compiler, but has the least shared memory of NVIDIA's.
    variants = {target: variants_after_the_first_call(target) for target in ("sm90", "gfx942")}
    norms = {target: shared_memory_of_norms(target) for target in ("sm89", "sm90", "gfx942")}
    print(json.dumps({"variants": variants, "norms": norms, "head": shared_memory_of_a_head_with_a_bias("sm100")}))
