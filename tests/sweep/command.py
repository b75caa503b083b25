"""The sweep's command line. PyTorch is imported late, once the environment says which devices it may see."""

import enum
import functools
import os
import warnings
from typing import Annotated, Any

import typer
from rich.console import Console
from sweep import page
from sweep.outcome import TARGETS, Outcome, Status, shares
from sweep.workers import run_all

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Device(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"


class Dtype(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@app.command()
def sweep(
    types: Annotated[list[str] | None, typer.Argument(metavar="TYPE", help="Only these model types.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes.")] = min(os.cpu_count() or 1, 16),
    device: Annotated[Device, typer.Option(help="'auto' takes the GPU if there is one.")] = Device.AUTO,
    dtype: Annotated[Dtype, typer.Option()] = Dtype.FLOAT32,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for one type.")] = 300,
    update: Annotated[bool, typer.Option("--update", help="Put these types into the stored result.")] = False,
    page_only: Annotated[bool, typer.Option("--page-only", help="Write the page from the stored results.")] = False,
) -> None:
    """Check that tigon.patch keeps the step of every model type, and what it fuses.

    A run of all types in float32 is stored, and rewrites docs/models.md. Exits with 1 on a failure or a missed target.
    """
    if page_only:
        page.PAGE.write_text(page.render(page.stored()))
        return
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="critical")
    if device is Device.CPU:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    known, version, place = _survey()
    if unknown := [name for name in types or () if name not in known]:
        raise typer.BadParameter(f"transformers {version} has no type {unknown[0]!r}", param_hint="TYPE")

    earlier = [x for x in page.stored() if x.transformers == version]
    if update and not (types and earlier and dtype is Dtype.FLOAT32):
        message = f"it needs types, float32, and a stored result of transformers {version}"
        raise typer.BadParameter(message, param_hint="--update")

    names = list(dict.fromkeys(types or known))
    say = functools.partial(Console(markup=False, highlight=False).print, soft_wrap=True)
    say(f"{len(names)} types of transformers {version}, in {dtype} on {place}")
    outcomes = []
    for name, found in run_all(
        functools.partial(_check, dtype=dtype), names, min(workers, len(names)), timeout, _set_up
    ):
        outcomes.append(found or Outcome(name, Status.UNCHECKED, f"it crashed, or took more than {timeout:.0f} s"))
        say(_describe(outcomes[-1]), style="red" if outcomes[-1].failed else None)

    say()
    for share in (found := shares(outcomes)):
        say(f"{share.label}: {share}" + ("" if types or share.met else f"; MISSED {share.target:.0%}"))
    if update or (not types and dtype is Dtype.FLOAT32):
        page.store((earlier[0] if update else page.Result(version, place, [])).updated(outcomes, place))
        page.PAGE.write_text(page.render(page.stored()))
    # The targets are for all types together, but a type that was asked for must at least be checked.
    if not (all(outcome.status == Status.SAME for outcome in outcomes) if types else all(x.met for x in found)):
        raise typer.Exit(1)


def _survey() -> tuple[list[str], str, str]:
    """The types, the release of transformers, and where the steps run."""
    from sweep.models import model_classes

    from tigon.runtime.environment import describe_environment

    facts = describe_environment()
    place = "Triton's interpreter" if facts["interpreter"] else facts["device"]
    place = "the CPU (PyTorch code)" if place == "cpu" else place
    return list(model_classes()), facts["transformers"], f"{place}, torch {facts['torch'].partition('+')[0]}"


def _set_up() -> None:
    import sweep.check  # noqa: F401 (now, so that the first type's time does not include it)
    import torch

    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False  # or a vision tower's first layer would blunt the check


def _check(name: str, dtype: str) -> Any:
    import torch
    from sweep.check import check_type

    from tigon.runtime.device import default_device

    device = default_device()
    outcome = check_type(name, device, getattr(torch, dtype))
    if device.type != "cpu":
        try:
            torch.accelerator.synchronize()
        except RuntimeError:  # after a device-side assert, every later type would fail too
            os._exit(1)
    return outcome


def _describe(outcome: Outcome) -> str:
    if not outcome.coverage:
        return f"{outcome.name}: {outcome.status}: {outcome.detail}"
    cells = ", ".join(f"{feature} {page.cell(outcome.coverage.get(feature))}" for feature in TARGETS)
    notes = [outcome.detail, *(reason for coverage in outcome.coverage.values() for reason in coverage.reasons)]
    return "\n    ".join([f"{outcome.name}: {outcome.status} on {outcome.inputs}; {cells}", *filter(None, notes)])
