"""`tigon env`: the facts that a bug report needs."""

from rich.table import Column, Table

from tigon.cli.terminal import plain_console
from tigon.runtime.environment import describe_environment


def env() -> None:
    """Print the device, the driver and library versions, and the matmul precision flags."""
    table = Table(
        Column(style="bold", no_wrap=True), Column(overflow="fold"), box=None, show_header=False, pad_edge=False
    )
    for name, value in describe_environment().items():
        table.add_row(name, "-" if value is None else str(value))
    plain_console().print(table)
