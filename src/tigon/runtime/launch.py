"""Launches kernels in less host time than Triton does. Host time limits the speed of small models.

At every launch, Triton works out which compiled variant the arguments need, and asks the driver about every pointer. A
launch with the same numbers, dtypes and alignments as an earlier one needs the same variant, so it skips all that. The
grid and the `do_not_specialize` integers are not part of the cache key, so a new token count skips it too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from tigon.runtime import device as devices
from tigon.runtime.dispatch import INTERPRETED
from tigon.runtime.hardware import Limits
from tigon.runtime.recorder import STREAM, this_thread
from tigon.runtime.windows import fits, launch_in_windows

try:
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Ascend's Triton is too old for them, and its row in the table asks for none
    TensorDescriptor = type("TensorDescriptor", (), {})

try:
    from triton.knobs import HookChain
    from triton.knobs import runtime as knobs
except ImportError:  # Intel's and Ascend's Triton are too old, and none of their launches is cached
    HookChain = knobs = None

if INTERPRETED:
    from triton.runtime.interpreter import InterpretedFunction as Function
else:
    from triton import JITFunction as Function

_MAX_VARIANTS = 4096  # distinct launches of one kernel
_UNKNOWN: Any = None, None


def kernel(**jit_options: Any) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, for a function that is launched as `function[grid](*positional, **launch_options)`.

    The grid may be larger than the device allows. `enable_fp_fusion` is on unless the launch turns it off.
    """
    return functools.partial(_Kernel, **jit_options)


def describe(x: Tensor, block: list[int], shape: list[int] | None = None, strides: list[int] | None = None) -> Any:
    """A tensor descriptor that starts at `x`, by default with its shape and strides."""
    with torch._C.DisableTorchFunction():  # Triton reads the address, to check its alignment
        return TensorDescriptor(x, shape or x.shape, strides or x.stride(), block)


def _rebased(fields: dict[str, Any], base: Tensor) -> Any:
    """A copy of a recorded descriptor that points to another tensor of the same layout. It skips Triton's checks."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(fields, base=base)
    return descriptor


def _is_hooked() -> bool:
    """Whether a tool, such as a profiler, has set a launch hook. A hook is a `HookChain`, a plain function or None."""
    enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(
        (enter.calls if type(enter) is HookChain else enter is not None)
        or (leave.calls if type(leave) is HookChain else leave is not None)
    )


def _direct_stream(device: int) -> int | None:
    """The stream for a launch recorded on `device`, or None if it has to go the ordinary way."""
    driver = triton.runtime.driver.active
    return None if _is_hooked() or driver.get_current_device() != device else driver.get_current_stream(device)


def _limits_for(args: tuple[Any, ...]) -> Limits:
    first = next(x for x in args if isinstance(x, (Tensor, TensorDescriptor)))
    return devices.limits((first if isinstance(first, Tensor) else first.base).device)


class _Kernel(Function):
    """A `triton.jit` function that caches its compiled variants, and whose launches can be recorded."""

    def __init__(self, function: Callable[..., None], **jit_options: Any) -> None:
        super().__init__(function, **jit_options)
        self.jit_options = jit_options
        self._variants: dict[tuple[Any, ...], Any] = {}
        self._positions: dict[tuple[type, ...], tuple[list[int], list[int], list[int]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        if this_thread.recorder is not None:
            return functools.partial(self._record, this_thread.recorder, grid)
        return functools.partial(self._launch_afresh if INTERPRETED else self._launch, grid)

    def _record(self, recorder: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launches the kernel, and adds the launch to the replay that is being recorded."""
        with torch._C.DisableTorchFunction():  # the launch itself may read addresses
            compiled = (self._launch_afresh if INTERPRETED else self._launch)(grid, *args, **options)
        if INTERPRETED or compiled is None:
            recorder.exact &= TensorDescriptor not in map(type, args)
            launch = self._launch_afresh if INTERPRETED else self._launch
            recorder.add_call(launch, (grid, *args), options, None)
            return
        head = *(*grid, 1, 1)[:3], STREAM, compiled.function, compiled.packed_metadata, None, None, None
        device = triton.runtime.driver.active.get_current_device()
        values = list(args)
        for at, x in enumerate(args):
            if type(x) is TensorDescriptor:
                recorder.guard_alignment(x.base)
                values[at] = functools.partial(_rebased, vars(x) | {"base": None}, x.base)
        recorder.add_launch(compiled.run, [*head, *values], functools.partial(_direct_stream, device))

    def _launch_afresh(self, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        """Launches through Triton. Returns the compiled variant, or None if the grid had to be split."""
        options.setdefault("enable_fp_fusion", True)  # Triton's default depends on its version
        if fits(grid, device := _limits_for(args)):
            return self.run(*args, grid=grid, warmup=False, **options)
        return launch_in_windows(self, grid, device, args, options)

    def _launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        """Launches a cached variant directly if there is one. Returns the variant, or None if it cannot be cached."""
        types, values, traits = tuple(map(type, args)), list(args), list(args)
        tensors, descriptors, counts = self._positions.get(types) or self._find_positions(types)
        for position in tensors:
            tensor = args[position]
            values[position] = address = tensor.data_ptr()
            traits[position] = tensor.dtype, address % 16, tensor.is_cpu
        for position in descriptors:
            traits[position] = args[position].base.dtype, *args[position].block_shape
        for position in counts:
            if -(2**31) <= args[position] < 2**31:  # a larger one gets a wider type
                traits[position] = None
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        key = device, devices.changes, types, *traits, *options.items()
        compiled, limits = self._variants.get(key, _UNKNOWN)
        if compiled is None or not fits(grid, limits) or _is_hooked():  # only Triton's own launch calls the hooks
            compiled = self._launch_afresh(grid, *args, **options)
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            # AMD's back end also specialises on the size of each tensor's storage.
            if compiled is None or compiled.metadata.target.backend != "cuda":
                return None
            self._variants[key] = compiled, _limits_for(args)
            return compiled
        x, y, z = (*grid, 1, 1)[:3]
        stream = driver.get_current_stream(device)
        # The three Nones are the hooks' metadata, the enter hook and the exit hook.
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
        return compiled

    def _find_positions(self, types: tuple[type, ...]) -> tuple[list[int], list[int], list[int]]:
        """The positions of the tensors, of the descriptors, and of the `do_not_specialize` integers."""
        names, varying = self.fn.__code__.co_varnames, self.jit_options.get("do_not_specialize", ())
        tensors = [at for at, kind in enumerate(types) if issubclass(kind, Tensor)]
        descriptors = [at for at, kind in enumerate(types) if kind is TensorDescriptor]
        counts = [at for at, kind in enumerate(types) if kind is int and names[at] in varying]
        return self._positions.setdefault(types, (tensors, descriptors, counts))
