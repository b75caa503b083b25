"""The accuracy rule for one tensor, which docs/accuracy.md states. It is the same for every op, dtype and device.

An element's z is its error against float64, divided by sigma, the error that PyTorch's own rounding gives it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.testing.verdict import Verdict

SAMPLES = 8  # perturbed runs of the reference, from which sigma is estimated
MAX_Z = 16.0  # the limit on any element's |z|
SIZE = 1.3  # the limit on the rms of z
BIAS = 0.5  # the limit on |mean(z * sign(exact))|, which a wrong scale raises
SPREADS = 6  # the last two limits grow by this many times their sampling error
ELEMENTS_SHOWN = 3


class Sample(NamedTuple):
    """What one perturbation of the reference did to a tensor."""

    error: Tensor
    choices: Tensor | None  # [runs, elements]: the values that the discrete elements took

    @classmethod
    def of(
        cls, exact: Tensor, noisy: Tensor, jittered: Tensor, jittered_exact: Tensor, discrete: Tensor | None
    ) -> "Sample":
        error = _finite(jittered.double() - jittered_exact.double()) + _finite(noisy.double() - exact.double())
        return cls(
            error, None if discrete is None else torch.stack([jittered.double()[discrete], noisy.double()[discrete]])
        )


class Tolerance:
    """Judges results for one tensor, by how far each element of the reference's result, `plain`, is from float64.

    `discrete` marks the elements that move in jumps, such as an argmax. A near-tie may fall either way, so these are
    measured from the nearest value that any run of the reference gave.
    """

    def __init__(
        self, name: str, exact: Tensor, plain: Tensor, samples: Sequence[Sample], discrete: Tensor | None
    ) -> None:
        self.name, self.plain, self.discrete = name, plain, discrete
        self.exact = exact.double()
        self.rounded = exact.to(plain.dtype).double()  # overflows where the dtype must
        self.finite = self.rounded.isfinite()
        self.sign = self.exact.where(self.finite, 0).sign()
        if discrete is not None:
            known = torch.stack([self.exact[discrete], plain.double()[discrete]])
            self.choices = torch.cat([known, *(sample.choices for sample in samples if sample.choices is not None)])
        if plain.is_floating_point() and plain.numel():
            self.sigma = self._sigma(samples)
            self.limits = self._limits(samples)

    def judge(self, result: Tensor) -> Verdict:
        """The verdict on a tensor with the reference's shape and dtype."""
        if not result.numel():
            return Verdict(self.name)
        return self._judge_floats(result) if result.is_floating_point() else self._judge_integers(result)

    def _judge_floats(self, result: Tensor) -> Verdict:
        wide = result.double()
        same = (wide == self.rounded) | (wide.isnan() & self.rounded.isnan())
        misplaced = ~torch.where(self.finite, wide.isfinite(), same)
        z = self._z(self._error(wide))
        errors = torch.stack([self._relative_error(wide), self._relative_error(self.plain.double())])
        max_z, size, bias, error, plain_error = torch.cat([self._statistics(z), errors]).tolist()
        figures = {"max_z": max_z, "size": size, "bias": bias}
        excesses = [
            f"{name} {figures[name]:.3g} is {figures[name] / limit:.3g} times its limit of {limit:.3g}"
            for name, limit in self.limits.items()
            if figures[name] > limit
        ]
        message = ""
        if count := int(misplaced.sum()):
            message = f"NaN or infinity is out of place in {count} of {result.numel()} elements"
            message += self._worst_elements(result, misplaced)
        elif excesses:
            message = f"{'; '.join(excesses)} (relative error {error:.2e}, PyTorch's {plain_error:.2e})"
            message += self._worst_elements(result, z.abs(), z)
        return Verdict(self.name, message, error, plain_error, max_z, size, bias, self.limits)

    def _judge_integers(self, result: Tensor) -> Verdict:
        wrong = self._error(result.double()) != 0
        message = ""
        if count := int(wrong.sum()):
            message = f"{count} of {result.numel()} elements match no run of the reference"
            message += self._worst_elements(result, wrong)
        error, plain_error = (float((x != self.exact).double().mean()) for x in (result, self.plain))
        return Verdict(self.name, message, error, plain_error)

    def _sigma(self, samples: Sequence[Sample]) -> Tensor:
        """Each element's expected error."""
        info = torch.finfo(self.plain.dtype)
        magnitude = self.exact.where(self.finite, 0).abs()
        sigma = info.eps / 4 * magnitude.maximum(magnitude.median(-1, keepdim=True).values)
        sigma = sigma.maximum(functools.reduce(torch.hypot, (s.error for s in samples)) / math.sqrt(len(samples)))
        sigma = sigma.maximum(_finite(self.plain.double() - self.exact).abs())
        # GPUs flush fp32's subnormals to zero, and keep fp16's.
        return sigma.clamp(min=max(torch.finfo(torch.float32).tiny, info.tiny * info.eps))

    def _limits(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Size and bias get more room where elements are few, or where their errors move together."""
        _, sizes, biases = torch.stack([self._statistics(self._z(sample.error)) for sample in samples]).T
        spread = max(torch.stack([self._count().rsqrt(), sizes.std(), biases.square().mean().sqrt()]).tolist())
        return {"max_z": MAX_Z, "size": SIZE + SPREADS * spread, "bias": BIAS + SPREADS * spread}

    def _error(self, result: Tensor) -> Tensor:
        """`result - exact`, except that a discrete element is measured from its nearest choice."""
        error = result - self.exact
        if self.discrete is not None:
            gaps = (result[self.discrete] - self.choices).nan_to_num(math.inf)
            error[self.discrete] = gaps.gather(0, gaps.abs().argmin(0, keepdim=True))[0]
        return error

    def _z(self, error: Tensor) -> Tensor:
        return (error / self.sigma).nan_to_num(math.inf, math.inf, -math.inf).where(self.finite, 0)

    def _count(self) -> Tensor:
        return self.sign.abs().sum().clamp(min=1)

    def _statistics(self, z: Tensor) -> Tensor:
        """Max |z| over all elements; size and bias over those whose exact value is not zero."""
        outward, count = (z * self.sign).where(self.sign != 0, 0), self._count()
        return torch.stack([z.abs().max(), (outward.square().sum() / count).sqrt(), outward.sum().abs() / count])

    def _relative_error(self, result: Tensor) -> Tensor:
        error = (result - self.exact).where(self.finite, 0).norm().nan_to_num(math.inf, math.inf)
        return (error / self.exact.where(self.finite, 0).norm()).where(error != 0, 0)

    def _worst_elements(self, result: Tensor, badness: Tensor, z: Tensor | None = None) -> str:
        worst = badness.flatten().double().topk(min(ELEMENTS_SHOWN, badness.numel()))
        lines = ""
        for position in worst.indices[worst.values > 0].cpu():
            at = tuple(int(i) for i in torch.unravel_index(position, result.shape))
            got, exact, plain = (x[at].item() for x in (result, self.exact, self.plain))
            lines += f"\n  at {list(at)}: got {got:.9g}, float64 gives {exact:.9g}, PyTorch gives {plain:.9g}"
            lines += "" if z is None else f", z = {z[at].item():.3g}"
        return lines


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)
