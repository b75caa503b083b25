"""Compares a training step of a patched model with one of the plain model."""

import collections
import contextlib
import copy
import sys
from unittest import mock

import torch
from tiny_models import tiny_batch

import tigon
from tigon.ops.layer import steps
from tigon.ops.layer.segment import Segment
from tigon.ops.linear.lora import masks
from tigon.ops.linear.mlp import GatedMLP
from tigon.ops.linear.projections import Projections
from tigon.patching.batch.masks import LazyMask
from tigon.runtime import replay
from tigon.testing.perturbation import NOISE

LAYERS = "loss", "norms", "mlp", "rope"
# What a call from outside into a family of ops stands for.
_FAMILIES = {
    "linear_loss": "loss",
    "norm": "norms",
    "gated": "mlp",
    "rope": "rope",
    "embedding": "embedding",
    "moe": "experts",
    "attention": "attention",
    "causal_conv": "linear_attention",
    "mixer": "linear_attention",
}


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


def _features_of(segment):
    """Read from its steps, and not from what the plan says of itself."""
    for link in segment.links:
        match link.step:
            case steps.Norm(has_other=has_other):
                yield from ["norms", "residuals"] if has_other else ["norms"]
            case steps.Rope(norms=norms):
                yield from ["rope", "qk_norms", "norms", "norms"] if norms else ["rope"]
            case Projections(layers=layers) if len(layers) > 1 or layers[0].dropouts:
                yield "projections"
            case GatedMLP():
                yield from ["mlp", "projections"]


@contextlib.contextmanager
def fused_calls():
    """Counts the calls of Tigon's ops, by feature."""
    counts = collections.Counter()

    def count(frame, event, result):
        caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
        if event == "return" and frame.f_code is Segment.__call__.__code__ and result is not None:
            counts.update(_features_of(frame.f_locals["self"]))
        elif event == "call" and frame.f_code is LazyMask.of_row.__code__:
            counts["unpad"] = 1
        elif event == "call" and caller.startswith("tigon.patching"):
            match frame.f_globals.get("__name__", "").split("."):
                case ["tigon", "ops", family, "op"] if family in _FAMILIES:
                    counts[_FAMILIES[family]] += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(before)


@contextlib.contextmanager
def recordings():
    """For each pass of a segment that is recorded, whether it can be replayed."""
    found, record = [], replay.Recorder.record

    def noting(self, function, args):
        result, run = record(self, function, args)
        found.append(run is not None)
        return result, run

    with mock.patch.object(replay.Recorder, "record", noting):
        yield found


@contextlib.contextmanager
def one_mask_for_all():
    """In Tigon's PyTorch path and in PEFT's code alike, whatever the adapter. Rates must be multiples of 2^-16."""

    def kept(key, adapter, threshold, tokens, width):
        return torch.rand(tokens, width, generator=torch.Generator().manual_seed(0)) >= threshold / masks.LEVELS

    def dropout(x, rate, training, *_):
        mask = kept(None, None, rate * masks.LEVELS, x.shape[:-1].numel(), x.shape[-1])
        return x * mask.view(x.shape) / (1 - rate or 1) if training else x

    with mock.patch.object(masks, "kept", kept), mock.patch.object(torch._VF, "dropout", dropout, create=True):
        yield


def assert_runs_fused(model, features=LAYERS, **inputs):
    """A training call reaches the ops of these features, and no others."""
    with fused_calls() as calls:
        model(**tiny_batch() | inputs)
    assert set(calls).intersection(LAYERS) == set(features)
