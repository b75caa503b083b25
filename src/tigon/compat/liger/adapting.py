"""Helpers that all of the Liger adapters share."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from tigon.runtime.checks import check_choice

REPLACED: dict[str, Any] = {}  # functions that a program has replaced in `liger_kernel.transformers.functional`


class Function:
    """Replaces an `autograd.Function` of Liger's. It has only `apply`, since Tigon's ops bring their own backward."""

    apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if {"forward", "backward"} & set(vars(cls)):  # `apply` would silently ignore them
            raise NotProvidedError(f"a Function whose forward or backward {cls.__name__} could replace")


def function_class(name: str, apply: Callable[..., Any]) -> type[Function]:
    """A class called `name` whose `apply` is this function, which takes the arguments of `forward` after `ctx`."""
    members = {"apply": staticmethod(apply), "__module__": apply.__module__, "__doc__": apply.__doc__}
    return type(name, (Function,), members)


def scale_parameter(size: Any, init_fn: str, wanted: bool = True) -> nn.Parameter | None:
    """A parameter of ones or zeros, or None if it is not `wanted`."""
    check_choice("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(getattr(torch, init_fn)(size)) if wanted else None


class NotProvidedError(NotImplementedError):
    """Liger has this, and Tigon does not."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return (
            f"Tigon stands in for Liger Kernel here, and does not provide {self.what}. "
            "Tigon's docs/migration.md lists what is missing."
        )
