"""`tigon bench`: each op and a whole training step, beside the floor and the rivals."""

import enum
import functools
import importlib.util
import statistics
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tigon.bench import longest, skinny
from tigon.bench.measure import FLOOR, Figure, Meter
from tigon.bench.ops import rivals_of, time_workload
from tigon.bench.scenarios import SCENARIOS
from tigon.bench.step import time_step
from tigon.ops.spec import all_specs
from tigon.runtime import gate
from tigon.runtime.device import default_device
from tigon.runtime.environment import describe_environment


class Rival(enum.StrEnum):
    EAGER = "eager"
    COMPILE = "compile"
    LIGER = "liger"


class Confirmation(enum.StrEnum):
    FOLDED = "folded"
    WHOLE = "whole"


_NAMES_HELP = (
    f"Only these: ops; {', '.join(SCENARIOS)}, or 'step' for all of those; 'longest' for the longest sequence."
)
_CONFIRM_HELP = "Run each longest sequence: folded into rows, or also the longest of all in one piece (minutes)."


def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help=_NAMES_HELP)] = None,
    without: Annotated[list[Rival] | None, typer.Option(help="Leave this rival out.", case_sensitive=False)] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns for each rival.")] = 15,
    confirm: Annotated[Confirmation | None, typer.Option(help=_CONFIRM_HELP)] = None,
) -> None:
    """Time forward plus backward in bf16, beside PyTorch eager, torch.compile and Liger if it is installed."""
    specs = {name: spec for name, spec in all_specs().items() if spec.workloads}
    known = [*specs, skinny.NAME, "step", *SCENARIOS, "longest"]
    for name in names or ():
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint="NAME")
    chosen = names or known
    if confirm and "longest" not in chosen:
        raise typer.BadParameter("it applies only to 'longest'", param_hint="--confirm")
    device = default_device()
    if device.type not in ("cuda", "xpu") or not gate.HAS_TRITON or gate.INTERPRETED:
        _fail("tigon bench times the kernels, so it needs a GPU and Triton, with TRITON_INTERPRET unset.")
    steps = []
    for name in (skinny.NAME, *SCENARIOS, "longest"):
        if name in chosen or (name in SCENARIOS and "step" in chosen):
            if (lacking := _lacking(name, device)) is None:
                steps.append(name)
            elif names and (name in names or lacking == "transformers"):
                _fail(f"{name} needs {lacking}, which this machine lacks.")
            else:
                typer.echo(f"Leaving out {name}: it needs {lacking}.", err=True)

    console, meter = Console(markup=False, highlight=False), Meter(device, rounds)
    console.print(heading(describe_environment()), soft_wrap=True)
    for spec in (spec for name, spec in specs.items() if name in chosen):
        for workload in spec.workloads:
            title = f"{spec.name}: {workload.name}"
            with console.status(title):
                figures = time_workload(meter, workload, rivals_of(spec, without or ()))
            console.print("", table(title, figures))
    if skinny.NAME in steps:
        with console.status(skinny.NAME):
            timings = list(skinny.time_products(meter))
        console.print("", skinny_table(timings))
    for scenario in (SCENARIOS[name] for name in steps if name in SCENARIOS):
        title = f"training step: {scenario}"
        with console.status(title):
            figures = time_step(meter, scenario, without or ())
        console.print("", table(title, figures))
    if "longest" in steps:
        print_longest(console, longest.LongSteps(device, without or ()), confirm)


def _lacking(name: str, device: torch.device) -> str | None:
    if name == skinny.NAME:
        return "CUDA" if device.type != "cuda" else None
    scenario = SCENARIOS.get(name)
    if importlib.util.find_spec("transformers") is None:
        return "transformers"
    if scenario and scenario.lora_rank and importlib.util.find_spec("peft") is None:
        return "peft"
    return "CUDA" if scenario and scenario.graph and device.type != "cuda" else None


def print_longest(console: Console, long_steps: longest.LongSteps, confirm: Confirmation | None) -> None:
    title = f"longest sequence: {longest.ARCHITECTURE}, checkpointing, in {long_steps.capacity / 1e9:.1f} GB"
    peaks = {rival: functools.partial(long_steps.peak, rival) for rival in long_steps.steps}
    with console.status(title):
        reaches = {rival: longest.estimate(peak_at, long_steps.capacity) for rival, peak_at in peaks.items()}
    estimates = _table(title, "tokens, estimated", "KB a token", "measured to")
    for rival, reach in reaches.items():
        growth = f"{reach.bytes_per_token / 1e3:.0f}" if reach.bytes_per_token else ""
        estimates.add_row(rival, str(reach.tokens), growth, str(reach.measured_to or ""))
    console.print("", estimates)
    if not confirm:
        return
    lengths = {}
    for rival, reach in reaches.items():  # a line at a time, because each takes long
        lengths[rival] = longest.confirm(peaks[rival], reach.tokens)
        console.print(f"{rival} trained on {lengths[rival]} tokens, folded into rows of {longest.ROW}.")
    if confirm is Confirmation.WHOLE:
        rival = max(lengths, key=lengths.__getitem__)
        peak = long_steps.peak(rival, lengths[rival], folded=False)
        outcome = "out of memory" if peak is None else f"trained, in {peak / 1e9:.1f} GB"
        console.print(f"{rival} on {lengths[rival]} tokens in one sequence: {outcome}.")


def heading(environment: dict[str, object]) -> str:
    return "{device}; torch {torch}, Triton {triton}, transformers {transformers}; bf16".format_map(environment)


def table(title: str, figures: dict[str, Figure]) -> Table:
    result = _table(title, "ms", "over the floor", "peak MB")
    floor = figures.get(FLOOR, Figure(None)).milliseconds
    for name, figure in figures.items():
        if figure.milliseconds is None:
            result.add_row(name, "out of memory")
            continue
        ratio = f"{figure.milliseconds / floor:.3f}" if floor else ""
        peak = "" if figure.peak_bytes is None else f"{figure.peak_bytes / 1e6:.0f}"
        result.add_row(name, f"{figure.milliseconds:.3f}", ratio, peak)
    return result


def skinny_table(timings: list[skinny.Timing]) -> Table:
    result = _table(f"{skinny.NAME}: forward, by graph replay", "dtype", "rows", "µs", "library's µs", "speed")
    for timing in timings:
        times = f"{timing.microseconds:.1f}", f"{timing.library_microseconds:.1f}"
        result.add_row("{} x {}".format(*timing.shape), timing.dtype, str(timing.rows), *times, f"{timing.speed:.3f}")
    speeds = [timing.speed for timing in timings]
    for name, summary in (("geometric mean", statistics.geometric_mean(speeds)), ("least", min(speeds))):
        result.add_row(name, "", "", "", "", f"{summary:.3f}")
    return result


def _table(title: str, *numbers: str) -> Table:
    columns = Column("", min_width=24), *(Column(name, justify="right") for name in numbers)
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)


def _fail(message: str) -> None:
    typer.echo(message, err=True)
    raise typer.Exit(2)
