"""The inputs of a linear loss, with their checks, and the state that it keeps between forward and backward."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import by_probability, coefficients_for
from tigon.ops.linear_loss.ignored_tokens import TokenCounter
from tigon.runtime.checks import check_floats, check_number, check_positive, check_shape
from tigon.runtime.device import limits
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.precision import matmul_dtype

ALIGNMENT = 64  # elements; keeps every tile's rows on 128-byte lines
TENSORS = 7  # a Problem's fields are this many tensors, and then plain values

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the hidden states, the weight and the bias
HasGradient = Callable[[Tensor], Tensor]  # maps the upstream gradient to a new [tokens] bool tensor


class Problem(NamedTuple):
    """The tensors and options of one call. `cross_entropy/objective.py` defines `coefficients` and `sums`."""

    hidden: Tensor  # [tokens, hidden_size], contiguous
    weight: Tensor  # [classes, hidden_size], in the dtype of `hidden`
    bias: Tensor | None  # [classes], contiguous, and at least fp32
    target: Tensor  # [tokens], -1 where ignored
    coefficients: Tensor  # [tokens, 4]
    class_weight: Tensor | None
    # With LoRA (`lora.py`), the head is `[weight | frozen]`, and `hidden` is as wide as both together.
    frozen: Tensor | None  # [classes, any]
    smoothed: bool  # label smoothing: the loss uses the sum of the logits
    squared: bool  # z-loss: the loss uses the squared log-sum-exp
    summed: bool  # the loss is one number
    scale: float
    softcap: float | None
    temperature: float
    want_hidden: bool
    want_weight: bool
    want_bias: bool
    weight_dtype: torch.dtype  # of the weight's gradient: under autocast, wider than `weight`
    memory_budget: int | None
    kernels: bool  # run Triton kernels, and not PyTorch code
    # Where `weight` is one rank's rows of a head (`vocab_parallel.py`), the fields of its `ClassShard`:
    groups: str = ""
    offset: int = 0
    widest: int = 0
    raw: bool = False  # a `TileConsumer` needs tiles of raw scores
    by_probability: bool = False  # each token's loss is scaled by its target's probability
    computes_scores: bool = True  # if False, a `TileConsumer` gets empty tiles and computes the scores itself

    @property
    def folded(self) -> bool:
        """Whether tiles hold exponentials (`folding.py`), and not raw scores that need one more pass."""
        return self.foldable and not self.raw

    @property
    def foldable(self) -> bool:
        """Whether the dtype, the head and the loss allow folding.

        Exponentials overflow fp16, and label smoothing adds a term that is not a multiple of them. For a small head,
        the saved pass is not worth the extra rounding.

        A foldable problem sums unrounded scores even if its tiles are raw, so that adding a `TileConsumer` does not
        change the bits of a log-probability.
        """
        large = self.weight.shape[0] >= limits(self.hidden.device).many_classes
        return large and self.hidden.dtype != torch.float16 and not self.smoothed

    @property
    def launches_kernels(self) -> bool:
        return self.kernels and self.hidden.numel() > 0

    @property
    def want_head(self) -> bool:
        return self.want_weight or self.want_bias

    @property
    def d_hidden_dtype(self) -> torch.dtype:
        """The dtype in which a schedule returns `d_hidden`. A rank's partial sum stays in fp32 for the all-reduce."""
        return self.coefficients.dtype if self.groups else self.hidden.dtype

    def trained_hidden(self) -> Tensor:
        """Returns the columns of `hidden` that multiply `weight`, as a contiguous tensor."""
        return self.hidden if self.frozen is None else self.hidden[:, : self.weight.shape[1]].contiguous()

    def head_parts(self, d_hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs each part of the head with the columns of `d_hidden` that it produces."""
        if self.frozen is None:
            return [(self.weight, d_hidden)]
        rank = self.weight.shape[1]
        return [(self.weight, d_hidden[:, :rank]), (self.frozen, d_hidden[:, rank:])]

    def coefficients_at(self, sums: Tensor) -> Tensor:
        """Returns the loss's coefficients, which under `by_probability` depend on the complete sums."""
        return by_probability(self.coefficients, sums) if self.by_probability else self.coefficients

    def as_widest(self) -> "Problem":
        """Returns the problem with the widest rank's head shape. All ranks plan with it, so their chunks agree."""
        if not self.groups:
            return self
        return self._replace(weight=self.weight.new_empty(()).expand(self.widest, self.weight.shape[1]), groups="")

    def new_gradient_sums(self) -> Gradients:
        """Allocates accumulators for the wanted gradients, in at least fp32. Only the bias's is zeroed."""
        return (
            self.coefficients.new_empty(self.hidden.shape) if self.want_hidden else None,
            self.coefficients.new_empty(self.weight.shape) if self.want_weight else None,
            self.coefficients.new_zeros(self.weight.shape[0]) if self.want_bias else None,
        )

    def new_gradients(self) -> Gradients:
        """Allocates tensors in the shapes and dtypes of backward's results."""
        d_hidden, d_weight, d_bias = self.new_gradient_sums()
        return (
            None if d_hidden is None else d_hidden.to(self.hidden.dtype),
            None if d_weight is None else d_weight.to(self.weight_dtype),
            d_bias,
        )

    def rows(self, tokens: slice | Tensor) -> "Problem":
        return self._replace(
            hidden=self.hidden[tokens], target=self.target[tokens], coefficients=self.coefficients[tokens]
        )


class RunningSums(NamedTuple):
    """Forward's per-token state: the [tokens, 4] sums and, for the argmax, the largest score and its class."""

    sums: Tensor
    best: Tensor | None = None
    predicted: Tensor | None = None
    counter: TokenCounter | None = None  # until `wait_for_count`, only the logits matmul may be launched

    def rows(self, tokens: slice) -> "RunningSums":
        best, predicted = (None if x is None else x[tokens] for x in (self.best, self.predicted))
        return RunningSums(self.sums[tokens], best, predicted, self.counter)

    def wait_for_count(self) -> None:
        """Raises `TooManyIgnored` if forward should start again without the ignored tokens."""
        if self.counter is not None:
            self.counter.raise_if_dropping()


# What forward leaves for backward. Backward empties the list, so that each buffer is freed as soon as it is used.
Cache = list[Tensor | None]
# A registered operator's cache is always `Problem.new_gradient_sums`. These are its arguments in a schema.
GRADIENT_SUMS = dict.fromkeys(("hidden_sum", "weight_sum", "bias_sum"), Tensor | None)


def no_logits() -> Cache:
    """Returns an empty cache, from which the schedule by vocabulary recomputes all logits."""
    return [None, None]


def writable(saved: Sequence[Tensor | None]) -> Cache:
    """Lets backward write over a saved cache. `.data` skips the version counters, which a second backward checks."""
    return [None if buffer is None else buffer.data for buffer in saved]


def check_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, memory_budget: int | None
) -> None:
    check_floats("hidden", hidden, min_axes=1)
    check_head_weight("linear_weight", weight, "hidden", hidden)
    if bias is not None:
        check_floats("linear_bias", bias, hidden)
        check_shape("linear_bias", bias, weight.shape[:1], "one number a class")
    check_positive("logit_scale", logit_scale)
    if memory_budget is not None:
        check_number("memory_budget", memory_budget, least=0)


def check_head_weight(name: str, weight: Tensor, hidden_name: str, hidden: Tensor) -> None:
    check_floats(name, weight, hidden)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"{name} has shape {list(weight.shape)}; expected [one or more classes, {hidden.shape[-1]}]")
    if matmul_dtype(weight) != matmul_dtype(hidden):
        raise TypeError(f"{name} has dtype {weight.dtype}; expected {hidden.dtype}, as {hidden_name} has")


def aligned(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Pads both with columns of zeros if their rows are not a multiple of 16 bytes, which fast matmuls need."""
    size = weight.shape[1]
    if size % 8 == 0 or size < ALIGNMENT or not runs_kernels(hidden):
        return hidden, weight
    hidden, weight = (torch.cat([x, x.new_zeros(x.shape[0], -size % ALIGNMENT)], 1) for x in (hidden, weight))
    return hidden, weight


def make_problem(
    hidden: Tensor,
    weight: Tensor,
    indices: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    memory_budget: int | None,
    *,
    coefficients: Tensor | None = None,
    class_weight: Tensor | None = None,
    frozen: Tensor | None = None,
    reduction: str = "none",
    smoothed: bool = False,
    squared: bool = False,
) -> tuple[Tensor, Problem]:
    """Returns the tensor that receives the weight's gradient, and the `Problem`.

    `indices` are the checked targets. Without `coefficients`, the loss is their plain cross entropy.
    """
    dtype = matmul_dtype(hidden)
    wide = torch.promote_types(dtype, torch.float32)
    if coefficients is None:
        coefficients = coefficients_for(indices, weight.shape[0], None, reduction, 0.0, 0.0, wide)
    if weight.dtype not in (torch.float32, dtype):  # a matmul gives fp32 or its own dtype; autograd casts to others
        weight = weight.to(dtype)
    grad = torch.is_grad_enabled()
    rows = hidden if hidden.ndim == 2 else hidden.reshape(indices.shape[0], hidden.shape[-1])
    rows = rows if rows.dtype == dtype else rows.to(dtype)
    if frozen is None:
        rows, weight = aligned(rows, weight)
    else:
        rows, frozen = aligned(rows, frozen)
    return weight, Problem(
        hidden=rows.contiguous(),
        weight=weight.detach() if weight.dtype == dtype else weight.detach().to(dtype),
        bias=None if bias is None else bias.to(wide).contiguous(),
        target=indices,
        coefficients=coefficients,
        class_weight=class_weight,
        frozen=frozen,
        smoothed=smoothed,
        squared=squared,
        summed=reduction != "none",
        scale=float(logit_scale),
        softcap=None if softcap is None else float(softcap),
        temperature=float(temperature),
        want_hidden=grad and hidden.requires_grad,
        want_weight=grad and weight.requires_grad,
        want_bias=grad and bias is not None and bias.requires_grad,
        weight_dtype=weight.dtype,
        memory_budget=None if memory_budget is None else int(memory_budget),
        kernels=runs_kernels(hidden),
    )
