"""`tigon verify`: reads its options, and chooses what to check and where."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from tigon.cli.terminal import fail, require_known
from tigon.cli.verify_model import DTYPES, verify_model
from tigon.cli.verify_ops import verify_ops
from tigon.ops.spec import Spec, all_specs
from tigon.runtime import dispatch
from tigon.runtime.device import default_device, limits
from tigon.runtime.hardware import ACCELERATORS, DEVICES, TARGETS
from tigon.testing.trials import Trial

_PYTORCH_PATH = f"Tigon runs PyTorch code there: {dispatch.NO_KERNELS}."


def verify(
    ops: Annotated[list[str] | None, typer.Argument(metavar="OP", help="Check only these ops.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check only a few cases of each op.")] = False,
    case: Annotated[str | None, typer.Option(metavar="NAME", help="Check only this case.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="Check only this dtype, as in bfloat16.")] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Draw each case's input this many times.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The first seed.")] = 0,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write a whole bug report here.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="Check this model's patched step, in place of the ops.")
    ] = None,
    compile_for: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help=f"Only compile the kernels, with no device, for {', '.join(TARGETS)}."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let --model run the code that comes with it.")
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="Patch --model with fp8=True, however small it is.")] = False,
) -> None:
    """Check on this machine that every kernel, or a patched model, is as accurate as PyTorch. Exits with 1 if not."""
    if fp8 and model is None:
        raise typer.BadParameter("it needs --model", param_hint="--fp8")
    if compile_for is not None:
        if case is not None or dtype is not None or seeds != 1 or seed or model is not None or trust_remote_code:
            raise typer.BadParameter("it takes only OP, --quick and --json", param_hint="--compile-for")
        return _compile(compile_for, ops or [], quick, json_file)
    if model is not None:
        if ops or quick or case is not None or seeds != 1 or json_file:
            raise typer.BadParameter("it takes no OP, --quick, --case, --seeds or --json", param_hint="--model")
        if dtype is not None:
            require_known("--dtype", dtype, DTYPES)
        return verify_model(model, dtype, seed, trust_remote_code, fp8)
    if trust_remote_code:
        raise typer.BadParameter("it needs --model", param_hint="--trust-remote-code")
    device = _kernel_device()
    interpreted = device.type == "cpu"
    chosen = _choose(ops or [], quick, case, dtype, range(seed, seed + seeds), device)
    trials = [trial for trial in chosen if not (interpreted and trial.case.large)]
    left_out = [trial for trial in chosen if interpreted and trial.case.large]
    if not trials:
        reason = "these cases are too large for the interpreter, and need a GPU" if left_out else "no case is quick"
        raise typer.BadParameter(f"nothing to check: {reason}")
    if json_file:
        _require_writable(json_file)
    verify_ops(trials, left_out, json_file)


def _compile(target: str, ops: Sequence[str], quick: bool, json_file: Path | None) -> None:
    require_known("--compile-for", target, TARGETS)
    specs = _specs(ops)
    if json_file:
        _require_writable(json_file)
    if not DEVICES[target].kernels:
        fail(f"No kernels run on {target}, so there is nothing to compile. {_PYTORCH_PATH}")
    _require_triton()
    if dispatch.INTERPRETED:
        _start_again(interpreted=False)
    from tigon.cli.verify_builds import verify_builds  # it needs Triton

    verify_builds(target, specs, quick, json_file)


def _kernel_device() -> torch.device:
    """Where the kernels run. With no GPU, the command starts again under the interpreter."""
    _require_triton()
    if dispatch.INTERPRETED:
        return torch.device("cpu")
    device = default_device()
    if device.type not in ACCELERATORS:
        _start_again(interpreted=True)
    if not limits(device).kernels:
        fail(f"No kernels run on {device}, so there are none to check. {_PYTORCH_PATH} --model checks a step of it.")
    return device


def _require_triton() -> None:
    if not dispatch.HAS_TRITON:
        fail("Triton is not installed, so there are no kernels to check. Tigon runs PyTorch code here.")


def _start_again(interpreted: bool) -> None:
    """Restarts this command with TRITON_INTERPRET set. Triton reads it only when a kernel is defined."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _specs(ops: Sequence[str]) -> list[Spec]:
    specs = all_specs()
    for op in ops:
        require_known("OP", op, specs)
    return [specs[op] for op in dict.fromkeys(ops or specs)]


def _choose(
    ops: Sequence[str], quick: bool, case: str | None, dtype: str | None, seeds: range, device: torch.device
) -> list[Trial]:
    trials = [
        Trial(spec, spec_case, case_dtype, seed, device)
        for spec in _specs(ops)
        for spec_case in spec.cases
        for case_dtype, seed in itertools.product(spec_case.dtypes, seeds)
    ]
    if case is not None:
        require_known("--case", case, (trial.case.name for trial in trials))
        trials = [trial for trial in trials if trial.case.name == case]
    if dtype is not None:
        require_known("--dtype", dtype, (trial.dtype_name for trial in trials))
        trials = [trial for trial in trials if trial.dtype_name == dtype]
    if not (trials := [trial for trial in trials if limits(device).fp8 or not trial.case.fp8]):
        raise typer.BadParameter("nothing to check: these cases need fp8, which this device lacks")
    return [trial for trial in trials if trial.case.quick or not quick]


def _require_writable(file: Path) -> None:
    try:
        file.open("a").close()
    except OSError as error:
        raise typer.BadParameter(f"cannot write {file}: {error.strerror}", param_hint="--json") from error
