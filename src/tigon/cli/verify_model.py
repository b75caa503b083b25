"""`tigon verify --model`: one patched and one plain training step of the user's own model."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tigon.cli.terminal import fail, plain_console
from tigon.runtime import dispatch
from tigon.runtime.checks import MissingDtype
from tigon.runtime.device import default_device, force_limits, limits
from tigon.runtime.environment import describe_environment
from tigon.testing.batches import image_batch, text_batch
from tigon.testing.cases import dtype_name
from tigon.testing.pretrained import CannotLoad, load_model, load_processor
from tigon.testing.steps import Comparison, Gap, Inputs, NoReference, compare_steps, wider_dtype

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_COLUMNS = {"patched": "patched", "plain": "plain"}  # each column's title, and the field of `Gap` that it shows


def verify_model(name: str, dtype: str | None, seed: int, trust_remote_code: bool, fp8: bool = False) -> None:
    try:
        model = load_model(name, DTYPES[dtype] if dtype else None, trust_remote_code)
    except CannotLoad as reason:
        fail(f"Cannot check the model: {reason}")
    if model.dtype not in DTYPES.values():
        fail(f"{name} is saved in {dtype_name(model.dtype)}; choose one of {', '.join(DTYPES)} with --dtype.")

    device = default_device()
    device = device if device.type in ("cuda", "xpu") else torch.device("cpu")
    console = plain_console()
    say = functools.partial(console.print, soft_wrap=True)
    say(f"Checking {type(model).__name__} in {dtype_name(model.dtype)} on {_place(device)}.")
    draw: Callable[..., Inputs] = text_batch
    try:
        if processor := load_processor(name, model, trust_remote_code):
            draw = functools.partial(image_batch, processor=processor)
    except CannotLoad as reason:
        say(f"Using text alone, because its processor cannot prepare an image: {reason}")
    torch.manual_seed(seed)
    try:
        with Console(stderr=True).status("Running a wide, a plain and a patched step"), force_limits(fp8_width=0):
            comparison = compare_steps(model.to(device), lambda batch: draw(model, seed + batch), fp8)
    except MissingDtype as reason:
        fail(str(reason))
    except NoReference as reason:
        fail(f"The model does not train even without the patch: {reason}")
    except torch.OutOfMemoryError:
        needed = model.num_parameters() * wider_dtype(model.dtype).itemsize
        fail(f"Out of memory. The check needs a little over {needed / 1e9:.1f} GB on the device.")

    if fp8 and not comparison.report.fused["fp8"]:
        console.print("", comparison.report, "")
        fail("No layer of this model runs in FP8.")
    columns = {"FP8": "patched", "emulated": "emulated", dtype_name(model.dtype): "plain"} if fp8 else _COLUMNS
    console.print("", comparison.report, "", _table(comparison, wider_dtype(model.dtype), columns), "")
    if unused := [name for name, _ in model.named_parameters() if name not in comparison.gaps]:
        say(f"Not checked, because the batch gives them no gradient: {len(unused)} parameters, as {unused[0]}.")
    baseline = " than with FP8 emulated in PyTorch" if fp8 else ""
    if failures := comparison.failures:
        count = f"{len(failures)} of {len(comparison.gaps)} tensors"
        say(
            f"FAIL: {count} are less accurate with the patch{baseline}, over {comparison.batches} batches.",
            style="bold red",
        )
        raise typer.Exit(1)
    if not comparison.conclusive:
        fail("No verdict: the plain step is itself too inaccurate for a wrong gradient to show.")
    alike = "with FP8 emulated in PyTorch" if fp8 else "without"
    say(f"The loss and all {len(comparison.gaps) - 1} gradients are as accurate with the patch as {alike}.")


def _place(device: torch.device) -> str:
    if device.type != "cpu":
        return describe_environment()["device"] + ("" if limits(device).kernels else ", where Tigon runs PyTorch code")
    return "the CPU, " + ("under Triton's interpreter" if dispatch.INTERPRETED else "where Tigon runs PyTorch code")


def _table(comparison: Comparison, wide: torch.dtype, columns: dict[str, str]) -> Table:
    groups = defaultdict(list)
    for name, gap in comparison.gaps.items():
        groups[re.sub(r"\b\d+\b", "*", name)].append(gap)
    table = Table(
        Column("tensor", overflow="fold"),
        *(Column(name, no_wrap=True) for name in (*columns, "verdict")),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        caption=f"Relative error against {dtype_name(wide)}, in the layer nearest to failing.",
    )
    for name, gaps in groups.items():
        gap = _worst(gaps)
        errors = (f"{getattr(gap, field) / gap.size:.1e}" if gap.size else "-" for field in columns.values())
        verdict = Text("pass", "green") if gap.conclusive else Text("only noise")
        table.add_row(name, *errors, verdict if gap.passed else Text("FAIL", "bold red"))
    return table


def _worst(gaps: Iterable[Gap]) -> Gap:
    """The gap that is furthest past its limit, or else nearest to it."""
    return max(gaps, key=lambda gap: (not gap.passed, gap.patched / (gap.limit or math.inf)))
