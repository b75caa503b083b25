"""Schulman's k3 estimate of the KL, times an importance ratio, with an accurate value and gradient.

`gap` is log(reference / policy), and k3(gap) = exp(gap) - gap - 1.
"""

from collections.abc import Callable

from torch import Tensor

from tigon.losses.common import largest_exponent
from tigon.ops.divergence.exact import k3


def k3_times_ratio(logprobs: Tensor, gap: Tensor, log_ratio: Tensor, pool: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Returns `k3(gap) * exp(log_ratio)`, differentiable in `logprobs`.

    `log_ratio` is log(policy / old). `pool` is None for a ratio per token, and else averages over each sequence. The
    ratio may overflow where the product does not, as at a gap of 0. So it is capped, and the remaining factor
    multiplies the value at the end of forward, and the gradient at the end of backward.
    """
    largest, log_ratio = largest_exponent(logprobs), log_ratio.detach()
    rest = (log_ratio - largest).clamp(0, largest).exp()
    step = (logprobs - logprobs.detach()) * rest  # its value is 0, and its gradient `rest`
    gap, log_ratio = gap.detach() - step, log_ratio.clamp(max=largest) + (step if pool is None else pool(step))
    capped = _times_own_ratio(gap, log_ratio) if pool is None else k3(gap) * log_ratio.exp()
    return capped + (capped.detach() * (rest - 1)).where(rest > 1, 0)


def _times_own_ratio(gap: Tensor, log_ratio: Tensor) -> Tensor:
    """Returns `k3(gap) * ratio` for a per-token ratio. Its derivative by the log-probability is -ratio * gap.

    The product rule finds that as the difference of two terms near ratio * exp(gap), which cancels completely from a
    gap of about 20. But ratio * exp(gap) is reference / old, a constant, so for a large gap it is detached.
    """
    ratio = log_ratio.exp()
    far = (log_ratio + gap).detach().exp() - ratio * (1 + gap)
    return far.where(gap >= 1, ratio * k3(gap.clamp(max=1)))
