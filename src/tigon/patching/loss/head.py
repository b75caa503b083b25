"""A language-model head that can put off its logits, and compute a cross entropy in their place.

The loss runs in the head's `forward`, because only there have FSDP, ZeRO-3 and accelerate put the weight in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.linear_loss.op import linear_cross_entropy, linear_logprobs
from tigon.patching.adapters import applied_adapters, is_dense, is_lora, saved_copy
from tigon.patching.batch.outputs import padded_for_head
from tigon.patching.guards import (
    CONVERTED,
    awaits_conversion,
    has_foreign_hooks,
    has_plain_call,
    is_plain_linear,
    is_wrapped,
)
from tigon.patching.loss.callers import is_called_from
from tigon.patching.loss.lazy import LazyLogits, call_for_loss
from tigon.patching.loss.parallel import column_style, lazy_logits
from tigon.patching.loss.warn import is_training_step, warn_of_logits
from tigon.patching.modules.embedding import passed_on
from tigon.patching.swap import Fusion, fuse, fusion_of, is_overridden
from tigon.runtime.sharding import any_dtensor

HOOKED = "a hook expects to see the head's logits"
_NOT_LINEAR = "the head is not a plain nn.Linear: it is quantised or wrapped, or has code of its own"

LowRank = tuple[tuple[Tensor, Tensor], ...]  # adds `low @ up` to the logits, for each [tokens, rank], [rank, classes]
Keep = Callable[[Any], Any]  # see `call_for_loss`


@dataclass(frozen=True)
class Head(Fusion):
    """The fusion for an `nn.Linear` head.

    During a model's call, `_tigon_defers` holds the `Deferral` that makes the head return lazy logits, and
    `_tigon_loss` may hold a function to use in place of `linear_cross_entropy`.
    """

    memory_budget: int | None

    name: ClassVar[str] = "head"

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        memory_budget = self.memory_budget

        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            args = _with_padding(self, args, kwargs)
            if self._tigon_defers and (style := column_style(self)) is not None:
                if _defers(self, args, kwargs, is_parallel=True):
                    return lazy_logits(self, style, args[0])
            elif _defers(self, args, kwargs):
                return LazyLogits.of(self, args[0])
            if is_training_step(self) and not is_called_from("tigon.patching.loss.owner"):
                remedy = "Pass labels to the model, with return_logprobs=True for a loss of your own."
                warn_of_logits(self, "the head is called from outside the model", remedy)
            return base.__call__(self, *args, **kwargs)

        def loss(self: Any, hidden: Tensor, classes: int, low_rank: LowRank = (), **options: Any) -> Any:
            weight, bias = self.weight, self.bias
            if options.pop("parallel", False):
                suits = any_dtensor(weight) and is_dense(weight.to_local()) and len(weight) == classes
            else:
                suits = is_dense(weight) and weight.ndim == 2 and len(weight) >= classes
            if not suits:
                return None  # quantised or sharded, which shows only here, inside the hooks
            weight = passed_on(weight)
            if classes != len(weight):
                weight, bias = weight[:classes], None if bias is None else bias[:classes]
            if low_rank:
                options["lora_hidden"] = torch.cat([low for low, _ in low_rank], -1)
                options["lora_weight"] = torch.cat([up[:, :classes].T for _, up in low_rank], -1)
            function = linear_cross_entropy if self._tigon_loss is None else self._tigon_loss
            if options.pop("with_logprobs", False):
                return _with_logprobs(
                    function, hidden, weight, linear_bias=bias, memory_budget=memory_budget, **options
                )
            return function(hidden, weight, linear_bias=bias, memory_budget=memory_budget, **options)

        def forward(self: Any, input: Tensor, keep: Keep | None = None, **arguments: Any) -> Any:
            return base.forward(self, input, **arguments) if keep is None else keep(loss(self, input, **arguments))

        return {"__call__": __call__, "forward": forward, "_tigon_defers": None, "_tigon_loss": None}

    def attach(self, module: Any) -> None:
        module._tigon_defers = None  # on the instance from the start, or Dynamo would compile the second call again


@dataclass(frozen=True)
class HeadWrapper(Fusion):
    """The fusion for PEFT's LoRA layer or `modules_to_save` wrapper around a `Head`. Its parts may be sharded apart."""

    name: ClassVar[str] = "head_wrapper"

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _defers(self, args := _with_padding(self, args, kwargs), kwargs):
                return LazyLogits.of(self, args[0])
            return base.__call__(self, *args, **kwargs)

        def loss(self: Any, x: Tensor, **arguments: Any) -> Any:
            low_rank = []
            for name in applied_adapters(self) or () if saved_copy(self) is None else ():
                a, b, dropout = self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
                low = a(dropout(x.to(a.weight.dtype))) * self.scaling[name]
                up = b(torch.eye(low.shape[-1], dtype=low.dtype, device=low.device))  # its weight, read in its hooks
                low_rank.append((low, up))
            return call_for_loss(linear_of(self), x, low_rank=tuple(low_rank), **arguments)

        def forward(self: Any, *args: Any, keep: Keep | None = None, **kwargs: Any) -> Any:
            return base.forward(self, *args, **kwargs) if keep is None else keep(loss(self, *args, **kwargs))

        return {"__call__": __call__, "forward": forward, "_tigon_defers": None}

    attach = Head.attach


def obstacle(head: Any) -> str | None:
    """Why this module cannot put off its logits now, if it cannot."""
    if (copy := saved_copy(head)) is not None:
        if is_wrapped(head) or (fusion_of(head) is not None and is_overridden(head)):
            return _NOT_LINEAR
        linears = [copy]
    elif _is_lora(head):
        names = applied_adapters(head)
        if names is None or is_wrapped(head) or any(head.lora_bias[name] for name in names):
            return "the head's adapter is not plain LoRA"
        linears = [head.base_layer, *[head.lora_B[name] for name in names]]
    else:
        style = column_style(head)
        return _linear_obstacle(head) if style is None else _linear_obstacle(head, style.hooks, wrapped=True)
    for linear in linears:
        if reason := _linear_obstacle(linear):
            return reason
    return HOOKED if has_foreign_hooks(head) else None


def linear_of(head: Any) -> nn.Module:
    """The `nn.Linear` within a head that PEFT may have wrapped."""
    if (copy := saved_copy(head)) is not None:
        return copy
    return head.base_layer if _is_lora(head) else head


def is_fused(head: nn.Module) -> bool:
    return fusion_of(head) is not None and fusion_of(linear_of(head)) is not None


def fuse_head(head: nn.Module, memory_budget: int | None) -> None:
    if fusion_of(linear := linear_of(head)) is None:
        fuse(linear, Head(memory_budget))
    if fusion_of(head) is None:
        fuse(head, HeadWrapper())


def _with_logprobs(
    function: Any, hidden: Tensor, weight: Tensor, *, reduction: str, label_smoothing: float, **options: Any
) -> tuple[Tensor, Tensor]:
    """The loss and the log-probabilities. A plain cross entropy comes from those, with no matmul of its own."""
    logprobs = linear_logprobs(hidden, weight, **options)
    if function is not linear_cross_entropy or label_smoothing or reduction not in ("none", "sum", "mean"):
        return function(hidden, weight, reduction=reduction, label_smoothing=label_smoothing, **options), logprobs
    loss = 0.0 - (logprobs if reduction == "none" else logprobs.sum())
    if reduction == "mean":
        loss = loss / (options["target"] != options["ignore_index"]).sum().clamp(min=1)
    return loss, logprobs


def _with_padding(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The head's arguments, with unpadded hidden states put back into the batch's shape."""
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not head._tigon_defers:
        return args
    return (padded_for_head(args[0], head._tigon_defers),) if head._tigon_defers.is_open() else args


def _defers(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_parallel: bool = False) -> bool:
    """Whether this call of the head returns lazy logits."""
    if not head._tigon_defers:
        return False
    if head._tigon_defers.request is not None:
        head._tigon_defers.request.on_head()
    if len(args) != 1 or kwargs:
        return False
    is_tensor = isinstance(args[0], Tensor) if is_parallel else type(args[0]) is Tensor
    return is_tensor and not args[0].is_meta and head._tigon_defers.is_open()


def _is_lora(head: Any) -> bool:
    return (
        is_lora(head) if fusion_of(head) is None else not is_overridden(head) and is_lora(head, head._tigon_origin[0])
    )


def _linear_obstacle(module: Any, known_hooks: tuple[Any, ...] = (), wrapped: bool = False) -> str | None:
    if awaits_conversion(module):
        return CONVERTED
    if fusion_of(module) is None:
        is_linear = is_plain_linear(type(module)) and has_plain_call(module)
    else:
        is_linear = not is_overridden(module) and is_plain_linear(module._tigon_origin[0])
    if not is_linear or (not wrapped and is_wrapped(module)):
        return _NOT_LINEAR
    return HOOKED if has_foreign_hooks(module, known_hooks) else None
