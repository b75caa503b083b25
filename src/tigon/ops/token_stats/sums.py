"""The statistics and their gradient as functions of a few numbers per token.

One pass reduces a token's logits z, with t = z - shift, to a row of `sums`:

    shift     = max(z)
    rest      = sum(exp(t)) - 1
    moment    = sum(exp(t) * t)
    squares   = sum(exp(t) ** 2) - 1
    logit_sum = sum(z)

The largest logit's term of 1 is never added, so a confident token keeps its small entropy, whichever class it favours.
Only `logit_sum` mixes signs. The pass also gathers the logits of a list of ids, whose first is the target.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.cross_entropy import collectives

FIELDS = 5
VANISHED = -1e3  # a floor for t: exp(t) * t is 0 from here on, but would be NaN at -inf


class Request(NamedTuple):
    """What a call asks for: the ids to gather, the optional sums, and how scores become logits."""

    ids: Tensor  # [tokens, 1 or more], contiguous; -1 is padding, or in the first column an ignored token
    normalise: bool  # return the ids' log-probabilities, and not their logits
    moment: bool
    squares: bool
    logit_sum: bool
    scale: float
    softcap: float | None
    temperature: float
    kernels: bool  # run Triton kernels, and not PyTorch code

    def rows(self, tokens: slice | Tensor) -> "Request":
        return self._replace(ids=self.ids[tokens])


class Reduced(NamedTuple):
    """What the pass over the logits accumulates."""

    sums: Tensor  # [tokens, FIELDS]
    picked: Tensor  # the logits of `Request.ids`, in the same shape

    @classmethod
    def initial(cls, ids: Tensor, dtype: torch.dtype) -> "Reduced":
        sums = ids.new_zeros(ids.shape[0], FIELDS, dtype=dtype)
        sums[:, 0], sums[:, 1::2] = torch.finfo(dtype).min, -1
        return cls(sums, torch.zeros_like(ids, dtype=dtype))

    def rows(self, tokens: slice | Tensor) -> "Reduced":
        return Reduced(self.sums[tokens], self.picked[tokens])


class Outputs(NamedTuple):
    """The differentiable results, or their upstream gradients."""

    logprobs: Tensor | None = None
    of_ids: Tensor | None = None  # the log-probabilities or logits of `Request.ids`
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None


class Slopes(NamedTuple):
    """The gradient in compact form. A logit's is `exp(t) * (constant + linear * t)`, except at the listed `ids`."""

    line: Tensor  # [tokens, 3]: shift, constant and linear
    ids: Tensor  # each at most once a row
    at_ids: Tensor  # the whole gradient of those ids' raw scores
    dense: Tensor  # [tokens, 1 or more]; negative in the first column where only the ids have a gradient

    def rows(self, tokens: slice | Tensor) -> "Slopes":
        return Slopes(*[field[tokens] for field in self])

    def has_gradient(self) -> Tensor:
        return self.line[:, 1:].any(1) | self.at_ids.any(1)


def join(found: Reduced, groups: str) -> None:
    """Turns this rank's sums into those over all classes, in place. A rank has picked 0 for ids that it lacks."""
    shift, rest, moment, squares, logit_sum = found.sums.double().unbind(1)
    peak = collectives.all_reduce(shift, "max", groups)
    step = (shift - peak).clamp(min=VANISHED)
    shrink = step.exp()
    (rest, squares), (moment, logit_sum) = collectives.join_excess(
        torch.stack((rest, squares)),
        torch.stack((shrink, shrink.square())),
        torch.stack(((moment + (1 + rest) * step) * shrink, logit_sum)),
        groups,
    )
    found.sums.copy_(torch.stack((peak, rest, moment, squares, logit_sum), 1))
    found.picked.copy_(collectives.all_reduce(found.picked, "sum", groups))


def compute_outputs(request: Request, found: Reduced) -> Outputs:
    absent, t, log_total = request.ids < 0, found.picked - found.sums[:, :1], found.sums[:, 1].log1p()
    logprobs = (t - log_total[:, None]).masked_fill_(absent, 0)
    entropy = (log_total - _mean_exponent(found)).masked_fill_(absent[:, 0], 0) if request.moment else None
    return Outputs(
        logprobs[:, 0].clone(memory_format=torch.contiguous_format),
        logprobs if request.normalise else found.picked.masked_fill(absent, 0),
        (found.sums[:, 0] + log_total).masked_fill_(absent[:, 0], 0),
        entropy,
    )


def log_sum_squared_probs(found: Reduced) -> Tensor:
    return found.sums[:, 3].log1p() - 2 * found.sums[:, 1].log1p()


def slopes(request: Request, found: Reduced, upstream: Outputs) -> Slopes:
    """Derives the logits' gradient from the outputs'. With p the softmax, each output contributes:

    log-probability    1 - p at its own id, and -p elsewhere
    log-sum-exp        p
    entropy            p * (sum(p * t) - t)
    """
    ids, (shift, rest) = request.ids, found.sums[:, :2, None].unbind(1)
    t, total = found.picked - shift, 1 + rest

    direct = torch.zeros_like(t)  # the upstream gradient of each id's own value
    if upstream.of_ids is not None:
        direct += upstream.of_ids
    if upstream.logprobs is not None:
        direct[:, 0] += upstream.logprobs
    direct.masked_fill_(ids < 0, 0)  # padding gives 0, so a later sqrt or log may give it an infinite gradient
    constant = linear = torch.zeros_like(shift)
    if upstream.logsumexp is not None:
        constant = upstream.logsumexp[:, None]
    if upstream.entropy is not None:
        linear = -upstream.entropy[:, None]
    # Under a support, the other logits count only through these two, and 0 times a NaN among them would be NaN.
    dense = ids if request.normalise else ids[:, :1].masked_fill((constant == 0) & (linear == 0), -1)
    if upstream.entropy is not None:
        constant = constant - linear * _mean_exponent(found)[:, None]
    ids, direct = _merge_repeats(ids, direct)

    p = t.exp() / total
    at_ids = (constant + linear * t.clamp(min=VANISHED)) * p
    if request.normalise:
        taken = direct.sum(1, keepdim=True)
        complement = (rest - t.expm1()) / total  # 1 - p, in which a confident token keeps its small gradient
        others = direct.masked_fill(p > 0.75, 0).sum(1, keepdim=True).where(p > 0.75, taken - direct)
        at_ids += direct * complement - others * p
        constant = constant - taken
    else:
        at_ids = at_ids.masked_fill_(dense < 0, 0).add_(direct)
    at_ids *= softcap_slope(request, found.picked)
    line = torch.cat([shift, constant / total, linear / total], 1)
    return Slopes(line.masked_fill_(dense[:, :1] < 0, 0), ids, at_ids, dense)


def softcap_slope(request: Request, logits: Tensor) -> Tensor | float:
    """Returns the derivative of the logits with respect to their raw scores."""
    gain = request.scale / request.temperature
    if request.softcap is None:
        return gain
    return (1 - (logits * (request.temperature / request.softcap)).square()).clamp_(min=0).mul_(gain)


def sort_with_repeats(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts each row, and returns the sorted ids, their original columns, and a mask of the repeats."""
    ordered, places = ids.sort(dim=1, stable=True)
    return ordered, places, ordered == torch.nn.functional.pad(ordered, (1, 0), value=-2)[:, :-1]


def _merge_repeats(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Sums a repeated id's values into its first column, and pads the others. `scatter_add` is not deterministic."""
    if ids.shape[1] == 1:
        return ids, values
    ordered, places, repeats = sort_with_repeats(ids)
    totals, reach = values.gather(1, places), 1
    while reach < ids.shape[1]:
        totals[:, :-reach] += totals[:, reach:].where(ordered[:, reach:] == ordered[:, :-reach], 0)
        reach *= 2
    merged = values.scatter(1, places, totals.masked_fill_(repeats, 0))
    return ids.scatter(1, places, ordered.masked_fill_(repeats, -1)), merged


def _mean_exponent(found: Reduced) -> Tensor:
    return found.sums[:, 2] / (1 + found.sums[:, 1])
