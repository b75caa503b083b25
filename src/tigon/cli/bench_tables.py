"""What `tigon bench` prints."""

import statistics
from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from tigon.bench.results import COLD_START, TIGON, Pass, Row, Status


def heading(environment: dict[str, object]) -> str:
    return "{device}; torch {torch}, Triton {triton}, transformers {transformers}; bf16".format_map(environment)


def new_table(title: str, *numbers: str) -> Table:
    columns = Column(""), *(Column(name, justify="right", no_wrap=True) for name in numbers)
    return Table(
        *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True
    )


def workload_table(title: str, rows: list[Row]) -> Group:
    """A line for each implementation's whole call, and below them what became of those that have no figures."""
    wholes = {row.rival: row for row in rows}  # an implementation's last row
    forward = {row.rival: row.gpu_ms for row in rows if row.pass_ is Pass.FORWARD}
    timed = [row for row in wholes.values() if row.status is Status.OK]
    table = new_table("", "ms", "spread", "forward", "host", "/ floor", "peak MB", "error")
    if timed and timed[0].floor_ms:
        table.add_row("floor", f"{timed[0].floor_ms:.4g}")
    for row in timed:
        assert row.gpu_ms and row.gpu_ms_p20 and row.gpu_ms_p80
        figures = [
            (row.gpu_ms, ".5g"),
            ((row.gpu_ms_p80 - row.gpu_ms_p20) / row.gpu_ms, ".1%"),
            (forward.get(row.rival), ".5g"),
            (row.host_ms, ".3g"),
            (row.ratio, ".3f"),
            (row.peak_bytes and row.peak_bytes / 1e6, ".0f"),
            (row.error, ".2%"),
        ]
        table.add_row(row.rival, *("" if value is None else format(value, style) for value, style in figures))
    notes = [Text(f" {row.rival}: {row.status} ({row.note})") for row in wholes.values() if row.status is not Status.OK]
    return Group(Text(title), *([table] if timed else []), *notes)


def speed_summaries(rows: list[Row]) -> Iterator[str]:
    """For each op that ran on several workloads, Tigon's speed over each implementation's."""
    times = {(row.op, row.workload, row.rival): row.gpu_ms for row in rows}  # of whole calls, which come last
    speeds: dict[tuple[str, str], list[float]] = {}
    for (op, workload, implementation), theirs in times.items():
        if (
            implementation != TIGON
            and not implementation.endswith(COLD_START)
            and theirs
            and (ours := times.get((op, workload, TIGON)))
        ):
            speeds.setdefault((op, implementation), []).append(theirs / ours)
    for (op, implementation), found in speeds.items():
        if len(found) > 1:
            mean = statistics.geometric_mean(found)
            figures = f"geometric mean {mean:.3f}, least {min(found):.3f}, of {len(found)}"
            yield f"{op}, speed over {implementation}: {figures}"
