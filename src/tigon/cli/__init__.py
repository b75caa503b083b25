"""The `tigon` command. Each subcommand is a plain function in a module of its own."""

from typing import Annotated

import typer

from tigon import __version__
from tigon.cli.bench import bench
from tigon.cli.demo import demo
from tigon.cli.env import env
from tigon.cli.report import report
from tigon.cli.run import run
from tigon.cli.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(verify)
app.command()(bench)
app.command()(report)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(env)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"tigon {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Triton kernels for training language models."""


def main() -> None:
    app(prog_name="tigon")
