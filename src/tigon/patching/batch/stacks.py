"""Finds the stacks of layers with attention, and the models around them."""

import inspect
from collections.abc import Callable

from torch import nn

from tigon.patching.batch.attention import obstacle
from tigon.patching.batch.calls import KEPT, Batches
from tigon.patching.batch.graphs import NOT_REPLAYED, NOT_UNPADDED
from tigon.patching.batch.layer_probe import WATCHED, is_watched
from tigon.patching.batch.layers import Tokenwise
from tigon.patching.batch.tokenwise import MIXES
from tigon.patching.guards import runs_class_forward
from tigon.patching.loss.owner import find_owners
from tigon.patching.mixers import fusion as mixers
from tigon.patching.report import Findings
from tigon.patching.swap import fuse
from tigon.patching.variants import state_of


def patch_stacks(model: nn.Module, unpad: bool | None, graphs: bool, findings: Findings) -> None:
    modules = dict(model.named_modules())
    stacks = _stacks_in(modules, _attention_in)
    if graphs and not stacks:
        findings.leave_alone("", f"{NOT_REPLAYED}no stack of layers here has fused attention")
    if is_own := not stacks and unpad is not False:
        stacks, graphs = _stacks_in(modules, _has_own_attention), False
    owners = [owner for _, owner, _ in find_owners(model)]
    models = [name for name, module in modules.items() if _is_model(module) and module not in owners]
    for name in models:
        if inner := [stack.removeprefix(name).lstrip(".") for stack in stacks if _is_within(stack, name)]:
            fuse(modules[name], Batches(unpad, tuple(inner), graphs, is_own))
    for name, stack in stacks.items():
        if (backbone := max((each for each in models if _is_within(name, each)), key=len, default=None)) is None:
            continue
        norms = [x for x in modules[name.rpartition(".")[0]].children() if state_of(x, "norms")]
        for layer in (*stack, *norms):
            if state_of(layer, "tokenwise") is None:
                fuse(layer, Tokenwise())
        if unpad is not False and not is_own:  # of the model's own code, only a call can tell
            findings.add(backbone, "unpad", reason := _obstacle(name.removeprefix(backbone).lstrip("."), stack))
            if graphs:
                findings.add(backbone, "graphs", None if reason is None else f"{NOT_REPLAYED}{NOT_UNPADDED}")


def _stacks_in(modules: dict[str, nn.Module], is_stack: Callable[[nn.Module], object]) -> dict[str, nn.ModuleList]:
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList) and not any(_is_within(name, x) for x in stacks) and is_stack(module):
            stacks[name] = module
    return stacks


def _has_own_attention(stack: nn.Module) -> bool:
    """Whether the layers seem to have attention of their own: all take a mask, and none has a convolution."""
    forwards = [inspect.getattr_static(type(layer), "forward") for layer in stack.children()]
    takes = [inspect.isfunction(x) and "attention_mask" in inspect.signature(x).parameters for x in forwards]
    return bool(takes) and all(takes) and not any(isinstance(part, nn.Conv1d) for part in stack.modules())


def _is_within(name: str, outer: str) -> bool:
    return not outer or name.startswith(f"{outer}.")


def _is_model(module: nn.Module) -> bool:
    cls = type(module)
    return hasattr(cls, "post_init") and cls.forward is not nn.Module.forward and runs_class_forward(module)


def _attention_in(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if state_of(part, "attention")]


def _obstacle(name: str, stack: nn.ModuleList) -> str | None:
    """Why the stack will keep its padding, as far as `patch` can tell before a call. Else None."""
    if any(obstacle(part) for part in _attention_in(stack)):
        return ""  # the report names it there
    fused = {conv for part in stack.modules() if mixers.takes_bounds(part) for conv in part.children()}
    for inner, part in stack.named_modules(prefix=name):
        if isinstance(part, nn.Conv1d) and part.kernel_size != (1,) and part not in fused:
            return f"{KEPT}{inner} {MIXES.removeprefix('it ')}"
        if is_watched(part):
            return f"{KEPT}{inner} {WATCHED}"
    return None
