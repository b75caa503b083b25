"""How far a training run may lie from float64: the accuracy rule, taken over whole tensors.

Training feeds each step's rounding into the next, so elements stray together and cannot be judged one by one.
"""

import torch

from tigon.testing.perturbation import NOISE
from tigon.testing.rule import BIAS, SIZE, SPREADS


def drift(result, exact):
    """The error's length, and the length of its part along `exact`, which is what a wrong scale adds."""
    error = result - exact
    direction = torch.nn.functional.normalize(exact, dim=0)
    return torch.stack([error.norm(), (error @ direction).abs()])


def shares_of_limits(run, plain_runs, exact_runs):
    """Each figure of `run` over its limit. It passes if none is above 1. The first exact run had the same start."""
    shares = {}
    for name, exact in exact_runs[0].items():
        pairs = zip(plain_runs, exact_runs, strict=True)
        sizes, biases = torch.stack([drift(plain[name], wide[name]) for plain, wide in pairs]).T
        # As in the rule, a GPU's approximate exp and rsqrt are allowed the error of a short fp32 computation.
        sigma = max(_rms(sizes), NOISE * exact.norm())
        spread = max(sigma / exact.numel() ** 0.5, sizes.std(), _rms(biases))
        size, bias = drift(run[name], exact)
        # One event, such as a token sent to another expert, can set the size of a whole tensor's error. It is then
        # a single draw, whose spread is sigma itself.
        shares[f"size of {name}"] = float(size / (SIZE * sigma + SPREADS * sigma))
        shares[f"bias of {name}"] = float(bias / (BIAS * sigma + SPREADS * spread))
    return shares


def _rms(x):
    return x.square().mean().sqrt()
