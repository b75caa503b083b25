"""Builds functions from generated Python source, for hot paths where looping over a list of steps is too slow."""

import functools
import linecache
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any


class Constants:
    """The objects that generated code refers to. Calling it with an object returns that object's variable name."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._values: list[object] = []

    def __call__(self, value: object) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"c{len(self._values)}"
            self._values.append(value)
        return self._names[id(value)]

    def define(self, name: str, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        """A function with this body, and the constants in its closure. Equal bodies are compiled once."""
        body = "".join(f"        {line}\n" for line in lines)
        text = f"def make({', '.join(self._names.values())}):\n    def {name}({parameters}):\n{body}    return {name}\n"
        scope: dict[str, Any] = {}
        exec(_compiled(text), globals(), scope)
        return scope["make"](*self._values)


@functools.lru_cache(maxsize=512)
def _compiled(text: str) -> CodeType:
    file = f"<tigon {abs(hash(text)):x}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # for tracebacks
    return compile(text, file, "exec")
