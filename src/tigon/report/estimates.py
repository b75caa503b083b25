"""Changes in time with their uncertainty. A change is `log(after / before)`, so 0.02 is about 2%."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from tigon.bench.results import Spread

_quantile = NormalDist().inv_cdf
# The mean of the 20th, 50th and 80th percentiles of n normal draws has this variance, in units of sigma^2 / n. It is
# the mean of their nine covariances, p (1 - q) / (pdf(z_p) pdf(z_q)) for p <= q. The median alone has 1.57.
_PERCENTILES_VARIANCE = 1.14


class Estimate(NamedTuple):
    value: float
    variance: float

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.variance + other.variance)

    def widened(self, variance: float) -> "Estimate":
        return Estimate(self.value, self.variance + variance)


def log_time(times: Spread, rounds: int) -> Estimate:
    """The logarithm of a time, from its percentiles over `rounds` rounds. One round shows no variance."""
    low, median, high = map(math.log, times)
    if rounds < 2:
        return Estimate(median, 0.0)
    # Among few draws the percentiles lie closer together. This is Blom's formula for where the 80th is expected.
    sigma = (high - low) / (2 * _quantile((0.8 * (rounds - 1) + 0.625) / (rounds + 0.25)))
    return Estimate(fmean((low, median, high)), _PERCENTILES_VARIANCE * sigma**2 / rounds)


def pooled(estimates: Sequence[Estimate]) -> Estimate:
    """The inverse-variance mean. Its variance grows if the estimates disagree by more than their own allow."""
    weight = sum(1 / variance for _, variance in estimates)
    mean = sum(value / variance for value, variance in estimates) / weight
    chi_squared = sum((value - mean) ** 2 / variance for value, variance in estimates)
    return Estimate(mean, max(1, chi_squared / max(1, len(estimates) - 1)) / weight)


def excess_variance(differences: Sequence[Estimate]) -> float:
    """The variance to add to differences that should be 0, so that 90% of them fall within their 90% intervals.

    Unlike a mean square this ignores a few wild values, and unlike a median it follows a heavy tail.
    """
    needed = [(value / _quantile(0.95)) ** 2 - variance for value, variance in differences]
    return max(0.0, float(np.quantile(needed, 0.9, method="lower"))) if needed else 0.0


def critical_value(false_alarm_rate: float, tests: int) -> float:
    """The standard errors beyond which any of `tests` one-sided tests falls by chance at this rate (Bonferroni)."""
    return _quantile(1 - false_alarm_rate / max(1, tests))
