"""What a function can do that no stand-in sees, read from its bytecode."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LOCAL_LOADS = "LOAD_FAST", "LOAD_DEREF"
_STATEMENT_ENDS = "STORE_", "POP_", "JUMP_", "RETURN_", "RESUME"


class IdentityTest(NamedTuple):
    """An `is` test in a function, with the offsets of the instructions that may produce its operands."""

    line: int | None
    offsets: range
    names: frozenset[str]  # the local variables that they load
    with_none: bool


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def opnames(code: CodeType) -> frozenset[str]:
    """The opcodes in the code and its nested functions. A write to a closure variable counts as `STORE_GLOBAL`."""
    found = [each for part in nested_code(code) for each in dis.get_instructions(part)]
    writes_closure = any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in found)
    return frozenset([each.opname for each in found] + ["STORE_GLOBAL"] * writes_closure)


@functools.lru_cache(maxsize=4096)
def identity_tests(code: CodeType) -> tuple[IdentityTest, ...]:
    tests, start = [], 0
    previous: Any = None
    names: set[str] = set()
    for each in dis.get_instructions(code):
        if each.opname == "IS_OP" or each.opname.endswith(("IF_NONE", "IF_NOT_NONE")):
            with_none = each.opname != "IS_OP" or (previous.opname, previous.argval) == ("LOAD_CONST", None)
            line = each.positions.lineno if each.positions else None
            tests.append(IdentityTest(line, range(start, each.offset), frozenset(names), with_none))
        if any(load in each.opname for load in _LOCAL_LOADS):
            names.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
        elif each.opname.startswith(_STATEMENT_ENDS) and getattr(previous, "opname", "") != "COPY":  # not a `:=`
            start, names = each.offset + 1, set()
        previous = each
    return tuple(tests)


def current_instruction(frame: FrameType, offset: int | None = None) -> dis.Instruction:
    """The instruction that the frame is running, or the one at `offset`."""
    offset = frame.f_lasti if offset is None else offset
    return [each for each in dis.get_instructions(frame.f_code) if each.offset <= offset][-1]
