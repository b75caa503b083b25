"""Runs a grid that is larger than a device allows as several launches, each a window on the whole.

A Triton function cannot see its caller's values, so a window's place has to travel as arguments. So that no kernel has
to carry them on the devices that never need them, they are added here, to a copy of the kernel and of what it calls.
"""

import ast
import functools
import inspect
import linecache
import math
import textwrap
from typing import Any

import triton
import triton.language as tl
from triton.runtime import KernelInterface

from tigon.runtime.hardware import Limits

_WINDOW = ["window_start", "grid_x", "grid_y", "grid_z"]


def fits(grid: tuple[int, ...], device: Limits) -> bool:
    """Whether the device can run this grid in one launch."""
    return math.prod(grid) <= device.max_programs and max(grid[1:], default=0) <= device.max_grid_height


def launch_in_windows(
    kernel: Any, grid: tuple[int, ...], device: Limits, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Splits the launch. Each program runs once, and sees the ids and the grid that one launch would have given it."""
    windowed, programs = _windowed(kernel), math.prod(grid)
    for start in range(0, programs, device.max_programs):
        window = (min(programs - start, device.max_programs),)
        windowed.run(start, *(*grid, 1, 1)[:3], *args, grid=window, warmup=False, **options)


@triton.jit
def _program_id(window_start, grid_x, grid_y, grid_z, axis: tl.constexpr):  # type: ignore[no-untyped-def]
    flat = window_start + tl.program_id(0)
    return flat % grid_x if axis == 0 else flat // grid_x % grid_y if axis == 1 else flat // grid_x // grid_y


@triton.jit
def _num_programs(window_start, grid_x, grid_y, grid_z, axis: tl.constexpr):  # type: ignore[no-untyped-def]
    return grid_x if axis == 0 else grid_y if axis == 1 else grid_z


_BUILTINS = {"tl.program_id": _program_id, "tl.num_programs": _num_programs}


@functools.cache
def _windowed(function: Any) -> Any:
    """A copy of a Triton function that takes the window as its first arguments, and passes it on to its callees."""
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function.fn))).body[0]
    tree.decorator_list, scope = [], dict(function.fn.__globals__)
    tree.args.args[:0] = map(ast.arg, _WINDOW)
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        if callee := _replacement(name := ast.unparse(call.func), scope):
            call.func = ast.Name(f"windowed_{name.replace('.', '_')}")
            call.args[:0] = map(ast.Name, _WINDOW)
            scope[call.func.id] = callee

    source, file = ast.unparse(tree) + "\n", f"<{function.fn.__module__}.{tree.name} in windows, {id(function)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton will read it
    exec(compile(source, file, "exec"), scope)
    options = getattr(function, "jit_options", {})
    return triton.jit(
        scope[tree.name], **options | {"do_not_specialize": _WINDOW + options.get("do_not_specialize", [])}
    )


def _replacement(name: str, scope: dict[str, Any]) -> Any:
    """What a windowed function calls in place of `name`, or None if that call stays as it is."""
    first, *attributes = name.split(".")
    callee = functools.reduce(lambda owner, attribute: getattr(owner, attribute, None), attributes, scope.get(first))
    if isinstance(callee, KernelInterface) and not callee.fn.__module__.startswith("triton."):
        return _windowed(callee)
    return _BUILTINS.get(name)
