"""Compares a training step of a patched model with one of the plain model."""

import collections
import contextlib
import copy
import sys

import torch
from tiny_models import tiny_batch

import tigon
from tigon.ops.gated.op import geglu, swiglu
from tigon.ops.linear_loss.op import linear_cross_entropy
from tigon.ops.norm.op import rms_norm
from tigon.ops.rope.op import rope
from tigon.testing.perturbation import NOISE

_FEATURES = {linear_cross_entropy: "loss", rms_norm: "norms", swiglu: "mlp", geglu: "mlp", rope: "rope"}


def patched_copy(model, **options):
    model = copy.deepcopy(model)
    tigon.patch(model, **options)
    return model


def step(model, autocast=None, **inputs):
    """The loss and every gradient, by name."""
    device = next(model.parameters()).device
    model.zero_grad()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = model(**tiny_batch(device=device) | inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def gradients(model):
    named = model.named_parameters()
    return {name.removeprefix("_orig_mod."): p.grad.clone() for name, p in named if p.grad is not None}


def assert_as_close(actual, plain, exact, precision=torch.float32):
    """Each tensor is about as close to the float64 run as the plain model's is."""
    assert actual.keys() == plain.keys()
    for name, truth in exact.items():
        assert actual[name].dtype == plain[name].dtype, name
        error, plain_error = ((results[name].cpu() - truth).norm() for results in (actual, plain))
        # The plain model may hit a small tensor by luck. As in the accuracy rule, the least error to expect is one
        # rounding, or that of a short fp32 computation.
        assert error <= 3 * plain_error + max(torch.finfo(precision).eps, NOISE) * truth.norm(), name


def assert_trains_alike(patched, plain, autocast=None, **inputs):
    exact = step(copy.deepcopy(plain).to("cpu", torch.float64), **inputs)
    precision = autocast or next(plain.parameters()).dtype
    assert_as_close(step(patched, autocast, **inputs), step(plain, autocast, **inputs), exact, precision)


@contextlib.contextmanager
def fused_calls():
    """Counts the calls of Tigon's ops, by feature."""
    features = {op.__code__: feature for op, feature in _FEATURES.items()}
    counts = collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code in features:
            counts[features[frame.f_code]] += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(before)


def assert_runs_fused(model, features=("loss", "norms", "mlp", "rope"), **inputs):
    """A training call reaches the ops of these features, and no others."""
    with fused_calls() as calls:
        model(**tiny_batch() | inputs)
    assert set(calls) == set(features)
