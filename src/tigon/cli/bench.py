"""`tigon bench`: each op and a whole training step, beside the floor and the rivals."""

import enum
import importlib.util
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tigon.bench.measure import FLOOR, Figure, Meter
from tigon.bench.ops import rivals_of, time_workload
from tigon.bench.step import BATCH, STEP_MODELS, time_step
from tigon.ops.spec import all_specs
from tigon.runtime import gate
from tigon.runtime.device import default_device
from tigon.runtime.environment import describe_environment


class Rival(enum.StrEnum):
    EAGER = "eager"
    COMPILE = "compile"
    LIGER = "liger"


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Time only these: ops, models, or 'step' for all models.")
    ] = None,
    without: Annotated[list[Rival] | None, typer.Option(help="Leave this rival out.", case_sensitive=False)] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Turns for each rival.")] = 15,
) -> None:
    """Time forward plus backward in bf16, beside PyTorch eager, torch.compile and Liger if it is installed."""
    specs = {name: spec for name, spec in all_specs().items() if spec.workloads}
    known = [*specs, "step", *STEP_MODELS]
    for name in names or ():
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint="NAME")
    chosen = names or known
    models = [name for name in STEP_MODELS if name in chosen or "step" in chosen]
    device = default_device()
    if device.type not in ("cuda", "xpu") or not gate.HAS_TRITON or gate.INTERPRETED:
        _fail("tigon bench times the kernels, so it needs a GPU and Triton, with TRITON_INTERPRET unset.")
    if models and importlib.util.find_spec("transformers") is None:
        if names:
            _fail("The training steps need transformers, which is not installed.")
        typer.echo("Leaving out the training steps: transformers is not installed.", err=True)
        models = []

    console, meter = Console(markup=False, highlight=False), Meter(device, rounds)
    console.print(heading(describe_environment()), soft_wrap=True)
    for spec in (spec for name, spec in specs.items() if name in chosen):
        for workload in spec.workloads:
            title = f"{spec.name}: {workload.name}"
            with console.status(title):
                figures = time_workload(meter, workload, rivals_of(spec, without or ()))
            console.print("", table(title, figures))
    for model in models:
        title = f"training step: {model}, {BATCH[0]} x {BATCH[1]} tokens"
        with console.status(title):
            figures = time_step(meter, model, without or ())
        console.print("", table(title, figures))


def heading(environment: dict[str, object]) -> str:
    return "{device}; torch {torch}, Triton {triton}, transformers {transformers}; bf16".format_map(environment)


def table(title: str, figures: dict[str, Figure]) -> Table:
    numbers = (Column(name, justify="right") for name in ("ms", "over the floor", "peak MB"))
    result = Table(Column("", min_width=24), *numbers, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    result.show_edge = False
    floor = figures.get(FLOOR, Figure(None)).milliseconds
    for name, figure in figures.items():
        if figure.milliseconds is None:
            result.add_row(name, "out of memory")
            continue
        ratio = f"{figure.milliseconds / floor:.3f}" if floor else ""
        peak = "" if figure.peak_bytes is None else f"{figure.peak_bytes / 1e6:.0f}"
        result.add_row(name, f"{figure.milliseconds:.3f}", ratio, peak)
    return result


def _fail(message: str) -> None:
    typer.echo(message, err=True)
    raise typer.Exit(2)
