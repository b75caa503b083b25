"""Plain `tigon verify`: ops' cases, held to the accuracy rule on the user's own device."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from tigon.cli.terminal import plain_console
from tigon.runtime.environment import describe_environment
from tigon.testing.trials import Outcome, Trial, report


def verify_ops(trials: Sequence[Trial], left_out: Sequence[Trial], json_file: Path | None) -> None:
    environment = describe_environment()  # first, since a faulty kernel may leave the device unusable
    console = plain_console()
    interpreted = trials[0].device.type == "cpu"
    place = "the CPU, under Triton's interpreter: no GPU is in use" if interpreted else environment["device"]
    console.print(f"Checking the kernels on {place}.", soft_wrap=True)
    if left_out:
        chosen = len(trials) + len(left_out)
        console.print(f"Left out as too large for the interpreter: {len(left_out)} of {chosen} checks.")
    outcomes, too_large = _run(trials)
    _print_outcomes(console, outcomes)
    if too_large:
        console.print(f"Left out, because PyTorch's reference ran out of memory: {len(too_large)} more.")
    if json_file:
        document = report(outcomes, [*left_out, *too_large], environment)
        json_file.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
    if not all(outcome.passed for outcome in outcomes):
        raise typer.Exit(1)
    if not outcomes:
        raise typer.Exit(2)


def _run(trials: Sequence[Trial]) -> tuple[list[Outcome], list[Trial]]:
    """The outcomes, and the trials that did not fit in memory."""
    console = plain_console(stderr=True)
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
            console.print(f"{op}: {_tally(outcomes[first:])}")  # shows progress in a log, which has no bar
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
