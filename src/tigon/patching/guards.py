"""The one policy for when fused code may take the place of a model's own.

A fused module checks two things at each call: that nothing in the process wants to see PyTorch's own calls
(`interference`), and that all that its recording read is as it was (`Guards`). All of it traces under Dynamo.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from tigon.patching import hub_kernels
from tigon.runtime.codegen import Constants
from tigon.runtime.modes import run_while_compiling

HOOKED = "has a hook or a wrapper, as under a device map, tensor parallelism or ZeRO-3"
CONVERTED = "it has a qconfig, and torch.ao converts only the classes that it knows"
# Hooks from these packages only move weights and inputs into place. One of ZeRO-3's is wrapped for profiling.
_PLACEMENT = ("accelerate.hooks", "torch.distributed.fsdp", "deepspeed.runtime.zero", "deepspeed.utils.nvtx")
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "deepspeed.", "peft.")  # their hooks change no settings
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class Unrecognised(BaseException):
    """The module must run its own code, and the message says why. It is no `Exception`, which a model could catch."""


def interference() -> str | None:
    """Why nothing may be fused right now, as under a `torch.func` transform. None if fused code may run."""
    if torch._C._are_functorch_transforms_active():
        return "a transform of torch.func is active"
    if torch.compiler.is_compiling():
        return None
    if forward_ad._current_level >= 0 or torch._C._get_tracing_state():
        return "forward-mode differentiation or torch.jit.trace is active"
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    is_watched = any(type(mode) is not DeviceContext and not hasattr(mode, "spares_fusions") for mode in modes)
    return "a TorchFunctionMode is active" if is_watched else None


def class_of(x: Any) -> Any:
    """`type(x)`, but of a parametrized module its class beneath, since PEFT makes a new subclass for every call."""
    return type(x).__base__ if issubclass(type(x), nn.Module) and "parametrizations" in x._modules else type(x)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for table in _HOOKS for hook in getattr(module, table).values()]


def has_foreign_hooks(module: nn.Module, known: tuple[Any, ...] = ()) -> bool:
    """Whether it has a hook that is not `known`, and does more than put weights and inputs in place."""
    return any(hook not in known and not _is_placement(hook) for hook in hooks_of(module))


def runs_class_forward(module: nn.Module) -> bool:
    """Whether a call reaches the class's `forward` or its Hub kernel, and no other that was set on the instance."""
    attributes = module.__dict__
    return _is_own(attributes.get("_old_forward", attributes.get("forward")), module)  # accelerate calls the first


def is_wrapped(module: nn.Module) -> bool:
    """Whether code on the instance surrounds the class's `forward`, apart from the hooks that accelerate has itself."""
    if _is_own(forward := module.__dict__.get("forward"), module):
        return False
    by_accelerate = type(forward) is functools.partial and _is_placement(forward.func)
    return not (by_accelerate and runs_class_forward(module) and _only_places(module.__dict__.get("_hf_hook")))


def must_be_called(module: nn.Module) -> bool:
    """Whether a hook, a wrapper or `torch.compile` needs the module to be called, so that no fusion may bypass it.

    Hooks that only put weights in place do not count on a module that has no weights.
    """
    if module._compiled_call_impl is not None or is_wrapped(module) or has_foreign_hooks(module):
        return True
    is_placed = bool(hooks_of(module)) or not _is_own(module.__dict__.get("forward"), module)
    return is_placed and bool(module._parameters or module._buffers or module._modules)


def signs_of_wrapping(name: str) -> str:
    """A Python expression on the variable `name` that is a cheap first test: if false, so is `must_be_called`."""
    return " or ".join([*(f"{name}.{x}" for x in (*_HOOKS, "_compiled_call_impl")), f"'forward' in {name}.__dict__"])


def runs_users_code(module: nn.Module) -> bool:
    """Whether its call runs a forward hook or a wrapper of the user's, which may change any other module."""
    found = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    found += [module.__dict__["forward"]] if is_wrapped(module) else []
    codes = [getattr(each, "func", each) for each in found]  # `functools.wraps` copies `__module__`, but no globals
    homes = [getattr(code, "__globals__", {}).get("__name__", type(code).__module__) for code in codes]
    return not all(home.startswith(_LIBRARIES) for home in homes)


def awaits_conversion(module: nn.Module) -> bool:
    """Whether `torch.ao.quantization` is going to replace the module, for which its class must stay exact."""
    return module.__dict__.get("qconfig") is not None and type(module).__module__.startswith("torch.nn.")


@run_while_compiling
def is_original(function: Any, name: str) -> bool:
    """Whether the function is its library's own and no replacement. `name` is the start of its qualified name."""
    if inspect.isbuiltin(function):
        return f"{function.__module__}.{function.__name__}" == name
    code, home = getattr(function, "__code__", None), getattr(function, "__globals__", {}).get("__name__", "")
    # ZeRO-3 gives the whole process an `F.linear` of its own, which only saves its weight in another way.
    return code is not None and (
        f"{home}.{code.co_qualname}".startswith(name) or home.startswith("deepspeed.runtime.zero")
    )


def has_plain_call(module: nn.Module) -> bool:
    return is_original(type(module).__call__, "torch.nn.modules.module.Module._wrapped_call_impl")


def is_plain_linear(cls: Any) -> bool:
    """Whether this class's `forward` is PyTorch's own `F.linear` of its weight."""
    is_linear = is_original(cls.forward, "torch.nn.modules.linear.Linear.forward")
    return is_linear and is_original(torch.nn.functional.linear, "torch._C._nn.linear")


class Guards:
    """The conditions under which a recognition stays valid, as Python source in which the module is `self`.

    They are compiled into one function, so a few hundred take microseconds.
    """

    def __init__(self) -> None:
        self.constant = Constants()
        # For each line, who checks it: True for eager and compiled calls, False for eager only, None for compiled only.
        self.lines: dict[str, bool | None] = {}

    def require(self, condition: str, traced: bool | None = True) -> None:
        self.lines.setdefault(f"if not ({condition}): return False", traced)

    def bind(self, expression: str, traced: bool = True) -> str:
        """Assigns the expression to a new local variable of the guards, and returns that variable's name."""
        self.lines[f"{(name := f'm{len(self.lines)}')} = {expression}"] = traced
        return name

    def require_class(self, x: Any, name: str, traced: bool = True) -> None:
        if (cls := class_of(x)) is type(x):
            self.require(f"type({name}) is {self.constant(cls)}", traced)
        else:
            self.require(f"type({name}).__base__ is {self.constant(cls)}", traced)
            self.require(f"list({name}.parametrizations) == {list(x.parametrizations)}", traced)

    def require_member(self, cls: type, name: str) -> Any:
        """Returns the class's attribute, and requires that it stays the same object."""
        self.require(f"{self.constant(cls)}.{name} is {self.constant(member := getattr(cls, name))}")
        return member

    def require_bypassable(self, module: nn.Module, name: str) -> str | None:
        """Returns why the module in the variable `name` must be called, or None, and guards that answer."""
        self.require(f"{self.constant(has_global_hooks)}() is {has_global_hooks()}")
        self.require_member(class_of(module), "__call__")
        if has_global_hooks():
            return "is watched by a hook on all modules"
        if must_be_called(module):
            self.require(f"{self.constant(must_be_called)}({name})")
            return HOOKED
        self.require(f"not ({signs_of_wrapping(name)}) or not {self.constant(must_be_called)}({name})")
        return None if has_plain_call(module) else "has a __call__ of its own"

    def compile(self, for_dynamo: bool) -> Callable[[nn.Module], bool]:
        body = [f"    {line}" for line, traced in self.lines.items() if traced is not (False if for_dynamo else None)]
        lines = ["try:", *body, "    return True", "except (AttributeError, LookupError):", "    return False"]
        return self.constant.define("holds", "self", lines)


def _is_own(forward: object, module: nn.Module) -> bool:
    """Whether a `forward` set on the instance is absent, is the class's own, or is its Hub kernel."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return forward is None
    return forward.__func__ is type(module).forward or hub_kernels.is_hub_kernel(forward, module)


def _is_placement(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(_PLACEMENT)


def _only_places(hook: Any) -> bool:
    return _is_placement(type(hook)) and all(_only_places(part) for part in getattr(hook, "hooks", ()))
