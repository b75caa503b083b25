"""`tigon verify`: every op's spec, held to the accuracy rule on the user's own device."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from tigon.cli.verify_model import DTYPES, verify_model
from tigon.ops.spec import Spec, all_specs
from tigon.runtime import gate
from tigon.runtime.device import default_device, limits
from tigon.runtime.environment import describe_environment
from tigon.runtime.hardware import ACCELERATORS, TARGETS
from tigon.testing.trials import Outcome, Trial, report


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
) -> None:
    """Check on this machine that every kernel, or a patched model, is as accurate as PyTorch. Exits with 1 if not."""
    if compile_for is not None:
        if case is not None or dtype is not None or seeds != 1 or seed or model is not None or trust_remote_code:
            raise typer.BadParameter("it takes only OP, --quick and --json", param_hint="--compile-for")
        return _compile(compile_for, ops or [], quick, json_file)
    if model is not None:
        if ops or quick or case is not None or seeds != 1 or json_file:
            raise typer.BadParameter("it takes no OP, --quick, --case, --seeds or --json", param_hint="--model")
        if dtype is not None:
            _require_known("--dtype", dtype, DTYPES)
        return verify_model(model, dtype, seed, trust_remote_code)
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

    environment = describe_environment()  # now, while no kernel can have brought the device down
    console = Console(markup=False, emoji=False, highlight=False)
    place = "the CPU, under Triton's interpreter: no GPU is in use" if interpreted else environment["device"]
    console.print(f"Checking the kernels on {place}.", soft_wrap=True)
    if left_out:
        console.print(f"Left out as too large for the interpreter: {len(left_out)} of {len(chosen)} checks.")
    outcomes, too_large = _run(trials)
    _print_outcomes(console, outcomes)
    if too_large:
        console.print(f"Left out, because PyTorch's reference ran out of memory: {len(too_large)} more.")
        left_out += too_large
    if json_file:
        json_file.write_text(json.dumps(report(outcomes, left_out, environment), indent=1, allow_nan=False) + "\n")
    if not all(outcome.passed for outcome in outcomes):
        raise typer.Exit(1)
    if not outcomes:
        raise typer.Exit(2)


def _compile(target: str, ops: Sequence[str], quick: bool, json_file: Path | None) -> None:
    _require_known("--compile-for", target, TARGETS)
    specs = _specs(ops)
    if json_file:
        _require_writable(json_file)
    _require_triton()
    if gate.INTERPRETED:
        _start_again(interpreted=False)
    from tigon.cli.verify_builds import verify_builds  # it needs Triton

    verify_builds(target, specs, quick, json_file)


def _kernel_device() -> torch.device:
    """Where the kernels run. With no GPU, the command starts again under the interpreter."""
    _require_triton()
    if gate.INTERPRETED:
        return torch.device("cpu")
    device = default_device()
    if device.type not in ACCELERATORS:
        _start_again(interpreted=True)
    return device


def _require_triton() -> None:
    if not gate.HAS_TRITON:
        typer.echo("Triton is not installed, so there are no kernels to check. Tigon runs PyTorch code here.", err=True)
        raise typer.Exit(2)


def _start_again(interpreted: bool) -> None:
    """Triton reads the variable as kernels are defined, which importing Tigon may have done already."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _specs(ops: Sequence[str]) -> list[Spec]:
    specs = all_specs()
    for op in ops:
        _require_known("OP", op, specs)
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
        _require_known("--case", case, (trial.case.name for trial in trials))
        trials = [trial for trial in trials if trial.case.name == case]
    if dtype is not None:
        _require_known("--dtype", dtype, (trial.dtype_name for trial in trials))
        trials = [trial for trial in trials if trial.dtype_name == dtype]
    if not (trials := [trial for trial in trials if limits(device).fp8 or not trial.case.fp8]):
        raise typer.BadParameter("nothing to check: these cases need fp8, which this device lacks")
    return [trial for trial in trials if trial.case.quick or not quick]


def _require_known(parameter: str, name: str, known: Iterable[str]) -> None:
    names = dict.fromkeys(known)
    if name not in names:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(map(repr, names))}", param_hint=parameter)


def _require_writable(file: Path) -> None:
    try:
        file.open("a").close()
    except OSError as error:
        raise typer.BadParameter(f"cannot write {file}: {error.strerror}", param_hint="--json") from error


def _run(trials: Sequence[Trial]) -> tuple[list[Outcome], list[Trial]]:
    """The outcomes, and the trials that did not fit in memory."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    outcomes: list[Outcome] = []
    too_large: list[Trial] = []
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(trials))
        for op, group in itertools.groupby(trials, lambda trial: trial.spec.name):
            first = len(outcomes)
            for trial in group:
                progress.update(task, completed=len(outcomes) + len(too_large), description=", ".join(trial.labels))
                if outcome := trial.run():
                    outcomes.append(outcome)
                else:
                    too_large.append(trial)
            console.print(f"{op}: {_tally(outcomes[first:])}")  # a log has no bar, and shows progress by these
    return outcomes, too_large


def _print_outcomes(console: Console, outcomes: Sequence[Outcome]) -> None:
    table = Table(
        Column("op", no_wrap=True),
        Column("case", overflow="fold"),
        *(Column(name, no_wrap=True) for name in ("dtype", "Tigon", "PyTorch", "verdict")),
        box=box.SIMPLE_HEAD,
        padding=0,  # the longest names then fit in 80 columns
        show_edge=False,
        caption="Relative error against float64: the largest over tensors and seeds.",
    )
    for labels, group in itertools.groupby(outcomes, lambda outcome: outcome.trial.labels):
        table.add_row(*labels, *_summarize(list(group)))
    console.print("", table)
    for outcome in outcomes:
        if not outcome.passed:
            console.print(f"\nFAIL {', '.join(outcome.trial.labels)}", style="bold red", soft_wrap=True)
            console.print(f"{outcome.message}\nReproduce with: {outcome.trial.command}", soft_wrap=True)
    console.print(f"\n{_tally(outcomes)}")


def _summarize(outcomes: Sequence[Outcome]) -> tuple[str, str, Text]:
    floats = [verdict for outcome in outcomes for verdict in outcome.result.verdicts if verdict.limits]
    passed = all(outcome.passed for outcome in outcomes)
    return (
        _largest(verdict.error for verdict in floats),
        _largest(verdict.reference_error for verdict in floats),
        Text("pass", "green") if passed else Text("FAIL", "bold red"),
    )


def _largest(errors: Iterable[float | None]) -> str:
    known = [error for error in errors if error is not None]
    return f"{max(known):.1e}" if known else "-"


def _tally(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(outcome.passed for outcome in outcomes)} of {len(outcomes)} checks passed."
