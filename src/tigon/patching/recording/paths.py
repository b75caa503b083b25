"""Follows every path through a small module's code, to guard all that it reads. A numeric probe sees only one path."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tigon.patching import hub_kernels
from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.recording import bytecode
from tigon.patching.recording.graph import Effect, Node, Value, Varies
from tigon.patching.recording.objects import is_constant
from tigon.patching.recording.recorder import BRANCHES_ON, Recorder
from tigon.patching.recording.scope import Scope
from tigon.patching.recording.stand_ins import Proxy, StandIn, held, value_of
from tigon.patching.swap import was_added
from tigon.patching.variants import Obstacle

_MOST_BRANCHES, _MOST_PATHS = 12, 128
_CASTS = "to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "_cast"


class Paths(Recorder):
    """A recorder that runs the code once for each choice of branches, and keeps only the guards.

    Children with no parameters, such as an activation, count as part of the code.

    Args:
        probed: The kinds of branch that the module's numeric probe takes both ways.
        autocast: Whether the probe also sees what a change of autocast does.
    """

    def __init__(
        self, module: nn.Module, guards: Guards, probed: Collection[Varies] = (Varies.DTYPE,), autocast: bool = False
    ) -> None:
        super().__init__(module, guards)
        self.probed, self.autocast = probed, autocast
        self.called: dict[str, str] = {}  # for each such child that cannot be bypassed, why not
        self._choices: list[bool] = []
        self._taken: list[tuple[bool, Varies]] = []
        self._free: list[bool] = []  # the choices at branches whose sides may differ in more than casts

    def explore(self, run: Callable[[], object]) -> None:
        """Calls `run` once for each path. Raises `Unrecognised` at a branch that the numeric probe does not cover.

        A branch with a side that raises, as an assertion has, is allowed. A probe tries only some dtypes, and one
        device and grad mode, so the sides of a branch on those may differ only in casts.
        """
        pending: list[list[bool]] = [[]]
        complete = []
        calls: dict[tuple[bool, ...], object] = {}
        for _ in range(_MOST_PATHS):
            self._choices, self._taken, self._free, self.nodes = pending.pop(), [], [], []
            given = len(self._choices)
            with self.watching(), _unless_raised():
                run()
                complete.append(self._taken)
                if calls.setdefault(tuple(self._free), made := _calls_without_casts(self.nodes)) != made:
                    raise Unrecognised("it computes something else in 16 bits, on some device or without gradients")
            choices = [choice for choice, _ in self._taken]
            pending += [[*choices[:at], True] for at in range(given, len(choices))]
            if not pending:
                break
        starts = {tuple(choice for choice, _ in path[: at + 1]) for path in complete for at in range(len(path))}
        for path in complete:
            for at, (choice, varies) in enumerate(path):
                if varies not in self.probed and (*[each for each, _ in path[:at]], not choice) in starts:
                    raise Unrecognised(f"it branches on {BRANCHES_ON[varies]}")
        if pending or not complete:
            raise Unrecognised("it has too many branches" if pending else "it raises an error on test inputs")

    def explore_forward(self, cls: type, *ranks: int) -> None:
        """Explores the `forward` of this class, given one tensor of each rank."""
        self.explore(lambda: self.bound(cls, "forward", self.root)(*map(self.tensor, ranks)))

    def require_bypassed(self, names: Collection[str]) -> None:
        """Raises if one of these children, which the kernel would bypass, has to be called."""
        for name, reason in self.called.items():
            if name.partition(".")[0] in names:
                raise Unrecognised(reason) if reason.startswith("it") else Obstacle(f"{name} {reason}")

    def attribute(self, stand_in: StandIn, name: str) -> Any:
        found = super().attribute(stand_in, name)
        if was_added(type(held(stand_in).real), name):  # a probe runs the plain class
            raise Obstacle(f"its class has been given another {name}")
        return found

    def branch(self, value: Value) -> bool:
        if (at := len(self._taken)) == _MOST_BRANCHES:
            raise Unrecognised("it has too many branches")
        self._taken.append((at < len(self._choices) and self._choices[at], value.varies))
        asks_autocast = value.node is not None and value.node.callee is torch.is_autocast_enabled
        if value.varies is not Varies.DTYPE or (self.autocast and asks_autocast):
            self._free.append(self._taken[-1][0])
        return self._taken[-1][0]

    def number(self, value: Value) -> int:
        return 2 if value.varies is Varies.WIDTH else super().number(value)

    def text(self, value: Value) -> str:
        return "a result"

    def unpack(self, proxy: Proxy) -> Iterator[Any]:
        try:
            return super().unpack(proxy)
        except Unrecognised:
            if value_of(proxy).known is Tensor:
                raise
            node = value_of(proxy).node
            count = node.args[1] if node is not None and node.callee in ("chunk", torch.chunk) and node.args[1:] else 3
            return iter([proxy[at] for at in range(-count, 0)])

    def call(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.autocast and isinstance(real := held(stand_in).real, type) and issubclass(real, torch.autocast):
            return contextlib.nullcontext()
        if held(stand_in).real is torch.is_grad_enabled:
            return self.emit(stand_in, (), {}, Effect.NONE)
        return super().call(stand_in, args, kwargs)

    def call_module(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, module, source = held(stand_in)
        if (function := hub_kernels.pytorch_function(module)) is not module:
            return self.inline(function, args, kwargs)
        if source.name is None:
            if list(module.parameters()) or self.guards.require_bypassable(module, source.guard):
                raise Unrecognised("it calls a module that is not its own")
            return self.bound(type(module), "forward", stand_in)(*args, **kwargs)
        if next(module.parameters(), None) is None and not hasattr(module, "in_features"):
            try:
                if (reason := self.guards.require_bypassable(module, source.guard)) is None:
                    return self.bound(type(module), "forward", stand_in)(*args, **kwargs)
            except Unrecognised as refusal:
                reason = str(refusal)
            self.called[source.name] = reason
        self.nodes.append(Node(source, (), {}, [Value(Tensor)], Effect.UNKNOWN, ""))
        return self.tensor(3)

    def call_later(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        real: Any = held(callee).real if type(callee) is StandIn else None
        table: Any = getattr(real, "__self__", None)
        if type(table).__name__ == "ClassInstantier" and is_constant(args):
            # transformers' `ACT2FN[name]`, which makes a new activation at each call
            entry = f"dict.get({self.guards.constant(table)}, {self.guards.constant(args[0])})"
            self.guards.require(f"{entry} is {self.guards.constant(dict.get(table, args[0]))}", traced=False)
            return self.shared(real(*args))
        if real in (torch.finfo, torch.device):
            return self.emit(callee, args, kwargs, Effect.NONE)
        if real in (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.autocast):
            raise Unrecognised("it changes grad mode or autocast")
        raise Unrecognised(f"it calls {getattr(real, '__qualname__', 'code')}, which the kernel does not")


def _calls_without_casts(nodes: list[Node]) -> object:
    """The recorded calls on tensors, with their constant arguments, in a form that two paths can be compared in."""

    def constants(x: Any) -> Any:
        if type(x) in (dict, slice):
            return constants(list(x.items()) if type(x) is dict else [x.start, x.stop, x.step])
        return [constants(item) for item in x] if type(x) in (tuple, list) else None if type(x) is Value else x

    working = [node for node in nodes if node.effect is not Effect.NONE and node.results[0].varies is Varies.DATA]
    working = [node for node in working if getattr(node.callee, "__name__", node.callee) not in _CASTS]
    return [constants((node.callee, node.args, node.kwargs)) for node in working]


@contextlib.contextmanager
def _unless_raised() -> Iterator[None]:
    """Ends a path at a `raise` or a failed `assert` in the model's code. Any other error is the recorder's limit."""
    try:
        yield
    except Exception as error:
        last = error.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        is_models = last is not None and type(last.tb_frame.f_globals) is Scope
        if not (is_models and bytecode.current_instruction(last.tb_frame, last.tb_lasti).opname == "RAISE_VARARGS"):  # type: ignore[union-attr]
            raise
