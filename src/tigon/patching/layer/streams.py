"""Finds the calls by which a layer with hyper-connections mixes its residual streams, and tests what they compute."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.hyper_connection.reference import mix_streams
from tigon.ops.layer.streams import Mix
from tigon.patching.batch.tokenwise import meta, results_of
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.probe import agree
from tigon.patching.modules.stream_probe import TOKENS, InFloat64, leaves, result_dtypes
from tigon.patching.recording.graph import Effect, Node, Value, Varies

if TYPE_CHECKING:
    from tigon.patching.layer.match import Matcher

UNMIXED = "it mixes its streams by its own code"
_DIFFERS = "its values or gradients are not those of mix_streams"
_CASTS = "to", "float", "type_as"
_MOST_DTYPES = 2  # each doubles the probe's runs


class Mixing(NamedTuple):
    step: Mix
    tensors: list[Value]
    dtypes: list[Value]
    nodes: list[Node]


def find_mixing(matcher: "Matcher", connection: Node) -> Mixing:
    """The calls that apply this hyper-connection's coefficients, as a `Mix` step. Raises `Unrecognised`."""
    x, coefficients = connection.args[1], connection.results[1:]
    nodes = _up_to_the_sum(matcher, coefficients)
    for node in nodes:  # and what gives their other operands an axis or a dtype, which this loop then visits too
        for value in node.inputs:
            producer: Any = value.node
            is_private = value is not x and all(user in nodes for user in matcher.users(value))
            if is_private and producer in matcher.items and producer not in nodes and _prepares(producer):
                nodes.append(producer)
    nodes.sort(key=matcher.items.index)
    made = [value for node in nodes for value in node.results]
    others = [value for node in nodes for value in node.inputs if value not in (*made, x, *coefficients)]
    dtypes = list(dict.fromkeys(value for value in others if _is_dtype(value)))
    branches = list(dict.fromkeys(value for value in others if value not in dtypes))
    if len(branches) != 1 or branches[0].varies is not Varies.DATA or len(dtypes) > _MOST_DTYPES:
        raise Unrecognised("its calls read more than the streams, the coefficients and one result")
    if any(user not in nodes for value in made[:-1] for user in matcher.users(value)):
        raise Unrecognised("other code reads a part of it")
    between = matcher.items[matcher.items.index(nodes[0]) : matcher.items.index(nodes[-1])]
    if any(item.effect is Effect.UNKNOWN for item in between):
        raise Unrecognised("other code runs in the middle of it")
    tensors = [x, *branches, *coefficients]
    try:
        with torch.enable_grad():
            step = _probe(nodes, tensors, dtypes, *connection.leaf.step.shapes[0])
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Unrecognised("it does not run on test inputs") from error
    return Mixing(step, tensors, dtypes, nodes)


def _up_to_the_sum(matcher: "Matcher", coefficients: Sequence[Value]) -> list[Node]:
    """The calls that follow from the coefficients until the first add, and any casts of its result."""
    nodes, reached = [], set(coefficients)
    for item in matcher.items:
        if reached.intersection(item.inputs):
            if not _is_plain(item):
                break
            nodes.append(item)
            reached.update(item.results)
            if item.callee in (operator.add, torch.add, "add"):
                while len(users := matcher.users(nodes[-1].results[0])) == 1 and _casts(users[0], nodes[-1]):
                    nodes.append(users[0])
                return nodes
    raise Unrecognised("other code reads the coefficients, or nothing adds them up")


def _is_plain(item: Any) -> bool:
    return type(item) is Node and item.leaf is None and item.effect is Effect.PURE


def _casts(item: Any, source: Node) -> bool:
    return _is_plain(item) and item.callee in _CASTS and item.args[0] is source.results[0]


def _prepares(node: Any) -> bool:
    """Whether the call only casts its input, or adds an axis to it."""
    index = node.args[1] if node.callee is operator.getitem and type(node.args[1]) is tuple else ()
    return _is_plain(node) and (node.callee in (*_CASTS, "unsqueeze") or any(part is None for part in index))


def _is_dtype(value: Value) -> bool:
    return value.node is not None and value.node.callee is getattr and value.node.args[1] == "dtype"


def _probe(nodes: list[Node], tensors: list[Value], dtypes: list[Value], n: int, channels: int) -> Mix:
    """Runs the nodes on test inputs with `n` streams, and returns the `Mix` that has their values and gradients."""

    def run(given: Sequence[Tensor], types: Sequence[torch.dtype]) -> Tensor:
        known: dict[Value, Any] = dict(zip((*tensors, *dtypes), (*given, *types), strict=True))
        for node in nodes:
            args, kwargs = substitute((node.args, node.kwargs), known)
            function = getattr(Tensor, node.callee) if type(node.callee) is str else node.callee
            known[node.results[0]] = function(*args, **kwargs)
        return known[nodes[-1].results[0]]

    shapes, count = [(n, channels), (channels,), (n,), (n, n)][: len(tensors)], len(tensors)
    x, y, post, *res = inputs = leaves([(*TOKENS, *shape) for shape in shapes])
    with InFloat64("add", "mul", "bmm", "sum"):
        mixed = run(inputs, [torch.float64] * len(dtypes))
    guesses = {False: res[0], True: res[0].mT} if res else {False: None}
    found = [key for key, matrix in guesses.items() if agree(mixed, mix_streams(x, matrix, y, post), inputs)]
    if not found:
        raise Unrecognised(_DIFFERS)
    floats = [torch.float32] * len(dtypes)
    results_of(lambda *tokens: run([meta((*tokens, *shape), x.dtype) for shape in shapes], floats), [n, channels])
    table = result_dtypes(lambda *each: [run([*map(Tensor.to, inputs, each)], each[count:])], count + len(dtypes))
    return Mix(tuple(shapes), found[0], table)


def substitute(tree: Any, known: dict[Value, Any]) -> Any:
    """A copy of nested containers, with each `Value` that is in `known` replaced by its entry."""
    if type(tree) is dict:
        return {key: substitute(item, known) for key, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(substitute(item, known) for item in tree)
    return known.get(tree, tree) if type(tree) is Value else tree
