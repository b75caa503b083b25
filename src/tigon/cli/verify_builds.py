"""`tigon verify --compile-for`: every op's kernels, compiled for a GPU that need not be here."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import triton
import typer
from rich import box
from rich.table import Column, Table
from rich.text import Text

from tigon.cli.terminal import plain_console
from tigon.ops.spec import Spec
from tigon.runtime.environment import describe_environment
from tigon.testing.builds import Build, Builder
from tigon.testing.trials import FORMAT_VERSION


def verify_builds(target: str, specs: Sequence[Spec], quick: bool, json_file: Path | None) -> None:
    console, log = plain_console(), plain_console(stderr=True)
    console.print(f"Compiling for {target} with Triton {triton.__version__}. No kernel is run.")
    builder, builds = Builder(target, quick), []
    for spec in specs:
        builds += (own := list(builder.build(spec)))
        log.print(f"{spec.name}: {_tally(own) if own else 'no further kernel.'}")

    console.print("", _table(builds))
    for build in builds:
        if build.fault:
            console.print(f"\nFAIL {build.op}, {build.call}, {build.dtype}", style="bold red", soft_wrap=True)
            console.print(f"{build.kernel or 'The call failed.'} {build.fault}", soft_wrap=True)
    if builder.left_out:
        console.print(f"\nLeft out, because {target} lacks their dtype: {len(builder.left_out)} calls.")
    console.print(f"\n{_tally(builds)}")

    failed = any(build.fault for build in builds)
    if json_file:
        document = {
            "format_version": FORMAT_VERSION,
            "passed": bool(builds) and not failed,
            "environment": describe_environment(),
            "target": target,
            "builds": [dataclasses.asdict(build) for build in builds],
            "left_out": [{"op": op, "call": call} for op, call in builder.left_out],
        }
        json_file.write_text(json.dumps(document, indent=1) + "\n")
    if failed or not builds:
        raise typer.Exit(1 if failed else 2)


def _table(builds: Sequence[Build]) -> Table:
    table = Table(
        *(Column(name, overflow="fold") for name in ("kernel", "call")),
        Column("dtype", no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in ("warps", "regs", "spill", "shared")),
        *(Column(name, no_wrap=True) for name in ("matrix", "verdict")),
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
        caption="Registers and spilled bytes of a thread, and shared bytes of a program.",
    )
    for build in builds:
        used = build.usage
        figures = (used.warps, used.registers, used.spilled_bytes, used.shared_bytes) if used else "----"
        table.add_row(
            *(build.kernel or "-", f"{build.op}, {build.call}", build.dtype, *map(str, figures)),
            (used and used.matrix_instructions) or "-",
            Text("FAIL", "bold red") if build.fault else Text("pass", "green"),
        )
    return table


def _tally(builds: Sequence[Build]) -> str:
    return f"{sum(not build.fault for build in builds)} of {len(builds)} kernels passed."
