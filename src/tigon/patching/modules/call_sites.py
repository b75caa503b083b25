"""Reads from a function's source how it calls another one, so that a probe can make the same calls."""

import ast
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from tigon.patching.modules.rebind import names_read

CONSTANTS = frozenset({type(None), bool, int, float, str})
UNKNOWN = ...  # stands for an argument that only the running model knows

# What an option that is not written as a constant may be, by the type of its default. An integer is an axis.
_CHOICES: dict[type, tuple[Any, ...]] = {bool: (False, True), int: (1, 2)}


class Site(NamedTuple):
    """The arguments of one call in the source. `keywords` names the last of the `values`."""

    values: tuple[Any, ...]
    keywords: tuple[str, ...]
    any_order: bool  # the code after the call accepts results with any strides

    def filled(self, unknowns: Iterable[Any]) -> tuple[Any, ...]:
        remaining = iter(unknowns)
        return tuple(next(remaining) if value is UNKNOWN else value for value in self.values)

    def call(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


def call_sites(caller: Callable[..., Any], name: str, callee: Callable[..., Any]) -> list[Site]:
    """The distinct calls of `name` in `caller`.

    If the source does not show one's arguments, it gets the required ones.
    """
    parameters = inspect.signature(callee.forward if isinstance(callee, nn.Module) else callee).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    sites: list[Site] = []
    # What transformers' attention functions are given may be transposed, and they return a contiguous result.
    standard = "ALL_ATTENTION_FUNCTIONS" in names_read(caller)
    views = _calls(caller, "view", "view_as")
    for call in _calls(caller, name) or (None,):
        any_order = standard and call is not None and all(view.lineno < call.lineno for view in views)
        keywords = {item.arg: _constant(item.value) for item in call.keywords if item.arg} if call else {}
        if call is None or any(isinstance(argument, ast.Starred) for argument in call.args):
            values = [UNKNOWN for key in defaults if defaults[key] is inspect.Parameter.empty and key not in keywords]
        else:
            values = [_constant(argument) for argument in call.args]
        names = itertools.islice(itertools.chain(defaults, itertools.repeat("")), len(values))
        choices = [
            _CHOICES.get(type(defaults.get(key)), (UNKNOWN,)) if value is UNKNOWN else (value,)
            for key, value in (*zip(names, values, strict=True), *keywords.items())
        ]
        sites += (Site(chosen, tuple(keywords), any_order) for chosen in itertools.product(*choices))
    return list(dict.fromkeys(sites))


def _calls(caller: Callable[..., Any], *names: str) -> list[ast.Call]:
    try:
        source = inspect.getsource(caller)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return []
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if getattr(call.func, "id", getattr(call.func, "attr", None)) in names]


def _constant(node: ast.expr) -> Any:
    try:
        value = ast.literal_eval(node)
    except ValueError:
        return UNKNOWN
    return value if type(value) in CONSTANTS else UNKNOWN
