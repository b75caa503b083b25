"""`tigon run`: an unchanged program, with Tigon in the place of Liger Kernel."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

import tigon.compat

_HIDING_OPTIONS = ("-E", "-I", "-S")  # with these, Python would not run the adapters' sitecustomize


def run(
    program: Annotated[
        str, typer.Argument(metavar="PROGRAM", help="A Python script, or a command such as torchrun or accelerate.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="They all go to PROGRAM.")] = None,
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as with python -m.")] = False,
) -> None:
    """Run a program that uses Liger Kernel on Tigon instead, with every Python process that it starts."""
    command = [*_python(), "-m", program] if module else _command_for(program)
    tigon.compat.liger.install()
    # The program takes over this process, so its signals, exit status and tracebacks are its own.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell script would inherit that
    try:
        os.execv(command[0], [*command, *(arguments or ())])
    except OSError as error:
        raise typer.BadParameter(f"{program!r} cannot be started: {error.strerror}", param_hint="PROGRAM") from error


def _command_for(program: str) -> list[str]:
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not program.endswith(".py") and (command := shutil.which(program, path=folders)):
        return [command]
    if not os.path.exists(program):
        raise typer.BadParameter(f"there is no script or command {program!r}", param_hint="PROGRAM")
    return [*_python(), program]


def _python() -> list[str]:
    """The command that starts this interpreter with its options, including the `-u` that torchrun gives its ranks."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *[option for option in options if option not in _HIDING_OPTIONS], *unbuffered]
