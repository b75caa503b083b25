"""Two runs side by side."""

import math
import statistics

from rich import box
from rich.progress_bar import ProgressBar
from rich.table import Table

from tigon.demo.training import Run

MAX_ROWS = 10


def loss_table(plain: Run, patched: Run) -> Table:
    """Both loss curves, as bars. A row is the mean of its steps."""
    table = Table("Steps", "Plain loss", "", "Patched loss", "", box=box.SIMPLE_HEAD)
    steps = len(plain.losses)
    stride = math.ceil(steps / MAX_ROWS)
    spans = [(start, min(start + stride, steps)) for start in range(0, steps, stride)]
    rows = [[statistics.fmean(run.losses[start:stop]) for run in (plain, patched)] for start, stop in spans]
    # With headroom, since a full bar changes colour and makes the least difference show.
    top = 1.02 * max((loss for row in rows for loss in row if math.isfinite(loss)), default=1.0)
    for (start, stop), row in zip(spans, rows, strict=True):
        cells = [(f"{loss:.4f}", _bar(loss, top)) for loss in row]
        table.add_row(f"{start + 1}-{stop}" if stop > start + 1 else str(stop), *cells[0], *cells[1])
    return table


def cost_table(plain: Run, patched: Run) -> Table:
    table = Table("", "Plain", "Patched", "Patched / plain", box=box.SIMPLE_HEAD)
    for label, form, before, after in [
        ("Tokens per second", "{:,.0f}", plain.tokens_per_second, patched.tokens_per_second),
        ("Peak memory", "{:.2f} GB", plain.peak_bytes / 1e9, patched.peak_bytes / 1e9),
    ]:
        table.add_row(label, form.format(before), form.format(after), f"{after / before:.2f}")
    return table


def _bar(value: float, top: float) -> ProgressBar:
    # Unlike rich's Bar, this one falls back to ASCII where the output's encoding needs it.
    return ProgressBar(top, value if math.isfinite(value) else 0, width=18)
