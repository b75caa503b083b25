"""What a linear loss is asked to compute, and what it keeps between forward and backward."""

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
HasGradient = Callable[[Tensor], Tensor]  # from the upstream gradient, a new flag for each token


class Problem(NamedTuple):
    """`cross_entropy/objective.py` defines `coefficients`, and the `sums` that forward finds."""

    hidden: Tensor  # [tokens, hidden_size], dense
    weight: Tensor  # [classes, hidden_size], in the dtype of `hidden`
    bias: Tensor | None  # [classes], dense, and at least fp32
    target: Tensor  # [tokens], -1 where ignored
    coefficients: Tensor  # [tokens, 4]
    class_weight: Tensor | None
    # With LoRA (`lora.py`), the head is `[weight | frozen]`, and `hidden` is as wide as both together.
    frozen: Tensor | None  # [classes, any]
    smoothed: bool  # the loss uses the sum of the logits
    squared: bool  # the loss uses the squared log-sum-exp
    summed: bool  # the loss is one number
    scale: float
    softcap: float | None
    temperature: float
    want_hidden: bool
    want_weight: bool
    want_bias: bool
    weight_dtype: torch.dtype  # of the weight's gradient: under autocast, wider than `weight`
    memory_budget: int | None
    kernels: bool  # Triton kernels serve it, and not PyTorch code
    # Where `weight` is one rank's rows of a head (`vocab_parallel.py`), the fields of its `ClassShard`:
    groups: str = ""
    offset: int = 0
    widest: int = 0
    raw: bool = False  # a `TileConsumer` needs tiles of raw scores
    by_probability: bool = False  # each token's loss is scaled by its target's probability
    computes_scores: bool = True  # or else the kernels leave a `TileConsumer` empty tiles, and it computes the scores

    @property
    def folded(self) -> bool:
        """Whether kept tiles hold exponentials, ready for the matmuls, and not raw scores that need one more pass."""
        return self.foldable and not self.raw

    @property
    def foldable(self) -> bool:
        """The sums are then over unrounded scores, so that a `TileConsumer` does not change a log-probability's bits.

        Exponentials outrun fp16's range, and smoothing adds a term that is no multiple of them. For a small head, the
        pass saved is not worth the extra rounding of the hidden states.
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
        """Of the gradient that a schedule gives. One rank's part of it is not rounded yet."""
        return self.coefficients.dtype if self.groups else self.hidden.dtype

    def trained_hidden(self) -> Tensor:
        """The columns that meet `weight`, and so make its gradient. They are dense."""
        return self.hidden if self.frozen is None else self.hidden[:, : self.weight.shape[1]].contiguous()

    def head_parts(self, d_hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each part of the head, with the columns of the hidden states' gradient that it makes."""
        if self.frozen is None:
            return [(self.weight, d_hidden)]
        rank = self.weight.shape[1]
        return [(self.weight, d_hidden[:, :rank]), (self.frozen, d_hidden[:, rank:])]

    def coefficients_at(self, sums: Tensor) -> Tensor:
        """The loss's coefficients, once the sums are complete."""
        return by_probability(self.coefficients, sums) if self.by_probability else self.coefficients

    def as_widest(self) -> "Problem":
        """To plan by, since ranks must cut the tokens alike."""
        if not self.groups:
            return self
        return self._replace(weight=self.weight.new_empty(()).expand(self.widest, self.weight.shape[1]), groups="")

    def new_gradient_sums(self) -> Gradients:
        """Buffers in which to sum the wanted gradients, in at least fp32. Only the bias's starts at zero."""
        return (
            self.coefficients.new_empty(self.hidden.shape) if self.want_hidden else None,
            self.coefficients.new_empty(self.weight.shape) if self.want_weight else None,
            self.coefficients.new_zeros(self.weight.shape[0]) if self.want_bias else None,
        )

    def new_gradients(self) -> Gradients:
        """Tensors like those that backward gives."""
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
    """What forward has found so far: the sums and, if it predicts, the largest score and its class."""

    sums: Tensor
    best: Tensor | None = None
    predicted: Tensor | None = None
    counter: TokenCounter | None = None  # while it is open, only projections may be launched

    def rows(self, tokens: slice) -> "RunningSums":
        best, predicted = (None if x is None else x[tokens] for x in (self.best, self.predicted))
        return RunningSums(self.sums[tokens], best, predicted, self.counter)

    def wait_for_count(self) -> None:
        if self.counter is not None:
            self.counter.raise_if_dropping()


# What forward leaves for backward. Backward empties the list, so that each buffer is freed as soon as it is used.
Cache = list[Tensor | None]
# A registered operator's cache is always `Problem.new_gradient_sums`. These are its arguments in a schema.
GRADIENT_SUMS = dict.fromkeys(("hidden_sum", "weight_sum", "bias_sum"), Tensor | None)


def no_logits() -> Cache:
    """The cache from which the schedule by vocabulary recomputes everything."""
    return [None, None]


def writable(saved: Sequence[Tensor | None]) -> Cache:
    """A saved cache for backward to write over. `.data` leaves the version counters alone, for a second backward."""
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
    """Copies with further columns of zeros, if the rows are no multiple of 16 bytes, which all fast matmuls need."""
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
    """The tensor that receives the weight's gradient, and the loss: by default, the cross entropy of `indices`."""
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
