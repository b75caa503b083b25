"""Recognises layers of experts. The router, and so the auxiliary loss, stays the model's own.

Most go through transformers' experts interface, which picks a function by a name in the config. Models may share a
config, so it is not changed: a fused module sees it through a view that has Tigon's name. That also reaches the
`forward` that expert parallelism has captured, which a subclass's would not.
"""

import inspect
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.moe.lora import LoRA, joined
from tigon.ops.moe.op import experts
from tigon.patching.guards import Guards, Unrecognised, is_original, runs_class_forward
from tigon.patching.modules.experts_lora import IMPLEMENTATION, KEYWORD, Pending, fuse_later_wrappers, with_deltas
from tigon.patching.modules.experts_probe import BIAS, GATED_WEIGHTS, WEIGHTS, Layer, routed_layer, stacked_layer
from tigon.patching.modules.probe import FLOATS, describe, takes_one_input
from tigon.patching.recording.paths import Paths
from tigon.patching.variants import Guarded, Variant
from tigon.runtime.precision import matmul_dtype

_INTERFACE = "transformers.integrations.moe"
_IN_PYTORCH = "eager", "auto", "grouped_mm", "batched_mm"  # the implementations that a probe can run
_FLAGS = "is_concatenated", "is_transposed", "has_bias", "has_gate"
_PLAIN = Tensor, nn.Parameter


@dataclass(frozen=True)
class Experts(Guarded):
    """Replaces the implementation that the config names at `patch`.

    If the config later names another, that one runs.
    """

    name: ClassVar[str] = "experts"

    def is_candidate(self, module: nn.Module) -> bool:
        """A module that is only named like experts is a candidate too, so that the report says why it is not fused."""
        is_named = type(module).__name__.endswith("Experts")
        return is_named or _is_on_interface(type(module)) or module._parameters.keys() >= {*GATED_WEIGHTS}

    def runs_class_forward(self, module: nn.Module) -> bool:
        """As in `guards`, but it allows transformers' parallel styles, whose wrappers still reach the interface."""
        is_styled = (getattr(vars(module).get("forward"), "__module__", None) or "").startswith(
            "transformers.distributed."
        )
        return runs_class_forward(module) or (is_styled and _is_on_interface(type(module)))

    def fingerprint(self, module: nn.Module) -> Hashable:
        return describe(module), tuple((type(x), x.dtype) for x in _stored(module))

    def members(self, base: Any) -> dict[str, Any]:
        fuse_later_wrappers()
        if not _is_on_interface(base):
            own = with_deltas(lambda module, args, kwargs: base.forward(module, *args, **kwargs))
            return {"forward": self.guarded(base, own)}
        (functions := sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS).register(IMPLEMENTATION, _dispatch)
        eager = _eager_forward(base)

        def plain(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
            return functions.get_interface(module.config._replaced, eager)(module, *args, **kwargs)

        return {"_tigon_forward": self.guarded(base, with_deltas(plain))}

    def attach(self, module: Any) -> None:
        super().attach(module)
        if _is_on_interface(type(module)) and hasattr(module, "config") and not isinstance(module.config, ConfigView):
            # A layer that is in no model has no implementation.
            module.config = ConfigView(module.config, module.config._experts_implementation or "eager")

    def detach(self, attributes: dict[str, Any]) -> None:
        if isinstance(attributes.get("config"), ConfigView):
            attributes["config"] = attributes["config"]._config

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        paths, stored = Paths(module, guards), _stored(module)
        if any(type(x) not in _PLAIN or x.dtype not in FLOATS for x in stored):
            raise Unrecognised("its weights are quantised")
        if len({x.dtype for x in stored}) > 1:
            raise Unrecognised("its weights differ in dtype")
        if _is_on_interface(base):
            _check_interface(module, base, paths)
            activation = "_apply_gate" if paths.root.has_gate else "act_fn"
            paths.explore(lambda: getattr(paths.root, activation)(paths.tensor(2)))
            with torch.enable_grad():
                run = _routed(_runner(routed_layer(module)))
        elif takes_one_input(module) and all(isinstance(getattr(module, x, None), Tensor) for x in GATED_WEIGHTS):
            paths.explore_forward(base, 2)
            with torch.enable_grad():
                layer = stacked_layer(module, hidden=getattr(module.down_proj, "ds_shape", module.down_proj.shape)[-1])
            if layer.activation.up_offset:
                raise Unrecognised("it is given every token, and a token of zeros has a gradient")
            run = _stacked(_runner(layer))
        else:
            raise Unrecognised("it does not use transformers' experts interface")
        paths.require_bypassed(module._modules.keys() - {"parametrizations"})
        return Variant(run)


def _routed(op: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """A variant's `run` for experts that are given `(tokens, expert ids, routing weights)`."""

    def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        y = op(module, *args, kwargs.get(KEYWORD)) if len(args) == 3 and len(kwargs) == (KEYWORD in kwargs) else None
        return None if y is None else y.to(args[0].dtype)

    return run


def _stacked(op: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """A variant's `run` for experts that are each given every token, scaled by zero unless it was chosen.

    A row of zeros has no output and no gradient, not even its own, so the op is told to skip it.
    """

    def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if len(args) != 1 or len(kwargs) != (KEYWORD in kwargs) or type(x := args[0]) is not Tensor or x.ndim != 2:
            return None
        count = module.down_proj.shape[0]
        chosen = x.any(-1).view(count, x.shape[0] // count)
        ids = torch.where(chosen, torch.arange(count, device=x.device)[:, None], count).view(-1, 1)
        return op(module, x, ids, x.new_ones(ids.shape), kwargs.get(KEYWORD))

    return run


def _runner(layer: Layer) -> Callable[..., Tensor | None]:
    """A function that runs the op on a module's weights, and returns None if the op cannot take them.

    It reads the weights at each call, since they may be parametrized.
    """
    (activation, interleaved, transposed, _), names, bias_names = layer, layer.weights, layer.biases

    def run(module: Any, x: Tensor, ids: Tensor, weights: Tensor, pending: Pending | None) -> Tensor | None:
        gate_up, down, *biases = [getattr(module, name) for name in (*names, *bias_names)]
        for tensor in (gate_up, down, *biases):
            if type(tensor) not in _PLAIN or tensor.dtype not in FLOATS or tensor.dtype != gate_up.dtype:
                return None
        if transposed:
            gate_up, down = gate_up.mT, down.mT
        elif not hasattr(gate_up, "ds_id"):  # as in PyTorch, backward reads the storage that forward used
            gate_up, down = gate_up.view_as(gate_up), down.view_as(down)
        adapters = [[] if pending is None else pending.on(name, transposed) for name in names]
        if not all(_suits(each, weight) for own, weight in zip(adapters, (gate_up, down), strict=True) for each in own):
            return None
        gate_up_bias, down_bias = biases or (None, None)
        x = x.to(matmul_dtype(gate_up))
        return experts(
            x,
            gate_up,
            down,
            ids,
            weights,
            gate_up_bias,
            down_bias,
            activation,
            interleaved,
            joined(adapters[0]),
            joined(adapters[1]),
        )

    return run


def _suits(adapter: LoRA, weight: Tensor) -> bool:
    """Whether the op can apply this adapter to the weight. It cannot if a tensor is sharded, or the scale is learnt."""
    a, b, scale = adapter
    is_plain = type(a) in _PLAIN and type(b) in _PLAIN and isinstance(scale, (int, float))
    return is_plain and a.device == b.device == weight.device and (*b.shape[:2], a.shape[2]) == tuple(weight.shape)


class ConfigView:
    """Reads and writes a config, but gives Tigon's name for one implementation of the experts."""

    def __init__(self, config: Any, replaced: str) -> None:
        vars(self).update(_config=config, _replaced=replaced)

    @property
    def _experts_implementation(self) -> str:
        name = self._config._experts_implementation
        return IMPLEMENTATION if (name or "eager") == self._replaced else name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or the config would be copied in this one's place
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


def _dispatch(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not hasattr(module, "_tigon_forward"):
        expected = "another, and a call of tigon.patch(model)"
        raise ValueError(f"the experts implementation is {IMPLEMENTATION!r}; expected {expected}")
    return module._tigon_forward(*args, **kwargs)


def _is_on_interface(cls: type) -> bool:
    return _INTERFACE in sys.modules and hasattr(cls, "_apply_gate")


def _eager_forward(cls: Any) -> Any:
    """The class's own `forward`, beneath the wrapper that transformers' experts interface has put around it."""
    wrappers = (vars(each).get("forward") for each in cls.__mro__)
    return next((each.__wrapped__ for each in wrappers if is_original(each, _INTERFACE)), cls.forward)


def _stored(module: nn.Module) -> list[Tensor]:
    """The experts' weights and biases that are plain parameters. Of a sharded one, it gives this rank's part."""
    found = (module._parameters.get(each) for name in sorted(WEIGHTS) for each in (name, BIAS.format(name)))
    return [getattr(x, "_local_tensor", x) for x in found if x is not None]


def _check_interface(module: Any, cls: Any, paths: Paths) -> None:
    """Raises `Unrecognised` unless the module uses transformers' own interface, with options that the op has."""
    interface, guards, root = sys.modules[_INTERFACE], paths.guards, paths.root
    if not is_original(guards.require_member(cls, "forward"), _INTERFACE):
        raise Unrecognised("its class overrides the forward of transformers' experts interface")
    functions: Any = interface.ALL_EXPERTS_FUNCTIONS
    is_shared = inspect.getclosurevars(cls.forward).nonlocals.get("experts_interface") is functions
    if not is_shared:
        raise Unrecognised("it has an experts interface of its own, as quantised experts do")
    if (implementation := module.config._replaced) not in _IN_PYTORCH:
        raise Unrecognised(f"its experts implementation is {implementation!r}, which Tigon does not replace")
    get = f"{guards.constant(functions)}.get(self.config._replaced)"
    guards.require(f"{get} is {guards.constant(functions.get(implementation))}", traced=False)
    for name, option in inspect.signature(interface.use_experts_implementation).parameters.items():
        if (
            not name.startswith("experts_")
            and (value := getattr(root, name, option.default)) != option.default
            and name not in _FLAGS
        ):
            raise Unrecognised(f"it has {name}={value!r}, which the kernel does not")
