"""Recognises a head that is column-parallel, in PyTorch's style or in transformers'.

Both put code around the head that gathers its input and lays out its logits. The fused loss has no logits, so it
gathers the input itself, and calls the head without that code. Other hooks, such as FSDP's, stay.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tigon.patching.loss.lazy import LazyLogits
from tigon.patching.loss.tape import Tape


class ColumnStyle(NamedTuple):
    mesh: Any
    input_layout: tuple[Any, ...]  # of a plain input
    local_output: bool  # the model gets the logits as a plain tensor, and not as a DTensor
    hooks: tuple[Callable[..., Any], ...]  # PyTorch's. transformers sets a `forward` on the instance instead.


def column_style(head: nn.Module) -> ColumnStyle | None:
    """How the head is column-parallel, or None if it is not.

    It is also None if the model would get only this rank's logits, and under Dynamo, which cannot read closures.
    """
    if not (head._forward_hooks or "forward" in head.__dict__) or torch.compiler.is_compiling():
        return None
    return _transformers_style(head) or _pytorch_style(head)


def lazy_logits(head: nn.Module, style: ColumnStyle, x: Tensor) -> LazyLogits:
    from torch.distributed.tensor import DTensor

    hidden = x if isinstance(x, DTensor) else DTensor.from_local(x, style.mesh, style.input_layout, run_check=False)
    logits = LazyLogits.of(head, hidden.full_tensor())
    logits.tape = _ParallelTape(head, x, style)
    return logits


class _ParallelTape(Tape):
    """A tape whose loss bypasses the parallel style. Real logits still come from the head's input and all its hooks."""

    def __init__(self, head: nn.Module, hidden: Tensor, style: ColumnStyle) -> None:
        super().__init__(head, hidden)
        self.style = style

    def call_head(self, *args: Any, **loss_arguments: Any) -> Any:
        from torch.distributed.tensor import DTensor, Replicate

        if not loss_arguments:
            return super().call_head(*args)
        with _without_parallel_style(self.head, self.style):
            loss = super().call_head(*args, parallel=True, **loss_arguments)
        if loss is None or self.style.local_output:
            return loss
        loss, *logprobs = loss if type(loss) is tuple else (loss,)
        loss = DTensor.from_local(loss, self.style.mesh, [Replicate()], run_check=False)
        return (loss, *logprobs) if logprobs else loss


@contextlib.contextmanager
def _without_parallel_style(head: nn.Module, style: ColumnStyle) -> Iterator[None]:
    attributes = vars(head)
    before = {name: attributes[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    for name, table in before.items():
        attributes[name] = type(table)((key, hook) for key, hook in table.items() if hook not in style.hooks)
    if not style.hooks:
        before["forward"] = attributes.pop("forward")
    try:
        yield
    finally:
        attributes.update(before)


def _pytorch_style(head: nn.Module) -> ColumnStyle | None:
    tables = (head._forward_pre_hooks, head._forward_hooks)
    hooks = tuple(
        hook for table in tables for hook in table.values() if _is_from(hook, "torch.distributed.tensor._api")
    )
    if len(hooks) != 2 or "forward" in head.__dict__:
        return None
    from torch.distributed.tensor.parallel import ColwiseParallel

    found = _closure(hooks[0]) | _closure(hooks[1])
    before, after = found.get("input_fn"), found.get("output_fn")
    functions = (getattr(before, "func", None), getattr(after, "func", None))
    if functions != (ColwiseParallel._prepare_input_fn, ColwiseParallel._prepare_output_fn):
        return None
    (input_layout, _), ((output,), local_output) = found["input_fn"].args, found["output_fn"].args
    return _style(found["device_mesh"], input_layout, output, local_output, hooks)


def _transformers_style(head: nn.Module) -> ColumnStyle | None:
    if not _is_from(forward := head.__dict__.get("forward"), "transformers.distributed.tensor_parallel"):
        return None
    found = _closure(forward)
    style, inner = found.get("self"), getattr(found.get("original_forward"), "__func__", None)
    if style is None or type(style).__name__ != "ColwiseParallel" or found.get("module") is not head:
        return None
    if inner is not nn.Linear.forward and not _is_from(inner, "tigon.patching.loss.head"):
        return None
    return _style(found["mesh"], (style.input_layouts,), style.output_layouts, style.use_local_output, ())


def _style(mesh: Any, input_layout: Any, output: Any, local_output: bool, hooks: tuple[Any, ...]) -> ColumnStyle | None:
    return ColumnStyle(mesh, input_layout, local_output, hooks) if output.is_replicate() or not local_output else None


def _is_from(function: object, module: str) -> bool:
    return getattr(function, "__module__", None) == module


def _closure(function: Any) -> dict[str, Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, cells, strict=True))
