"""One training run, arranged so that a wrong gradient shows in its results."""

import contextlib
import copy

import torch

from tigon.testing.perturbation import Float64, Perturber

LEARNING_RATE = 0.03  # at 0.1, training amplifies rounding enough to blur a wrong gradient


def starting_point(model, dtype, device, jitter_seed=None):
    """A copy to train, whose weights have the same values in every dtype. Buffers stay fp32, as in a loaded model."""
    model = copy.deepcopy(model)
    perturber = None if jitter_seed is None else Perturber(jitter_seed)
    for parameter in model.parameters():
        weight = parameter.data.bfloat16()
        parameter.data = (perturber.jitter(weight) if perturber else weight).to(dtype)
    return model.to(device)


def train(model, batches):
    """The losses, the final logits and each parameter's total update, by name. The run ends on its first batch again.

    The optimizer is plain SGD, because Adam would divide a gradient's wrong scale out again. It keeps master
    weights, because bf16 weights would swallow small updates.
    """
    names, parameters = zip(*model.named_parameters(), strict=True)
    initial = _flatten(parameters)
    master, losses, sizes = initial.clone(), [], [parameter.numel() for parameter in parameters]
    model.train()
    for batch in batches:
        losses.append(forward(model, batch).loss)
        # An expert may get no token in a step.
        master -= LEARNING_RATE * _flatten(torch.autograd.grad(losses[-1], parameters, materialize_grads=True))
        for parameter, weight in zip(parameters, master.split(sizes), strict=True):
            parameter.data.copy_(weight.view_as(parameter))
    with torch.no_grad():
        final = forward(model.eval(), batches[0])
    updates = dict(zip(names, (master - initial).cpu().split(sizes), strict=True))
    return {"losses": _flatten([*losses, final.loss]).cpu(), "logits": _flatten([final.logits]).cpu()} | updates


def forward(model, batch):
    # Models call `.float()` in their norms, rotary tables and loss. Backward follows the dtypes of forward.
    with Float64() if model.dtype == torch.float64 else contextlib.nullcontext():
        return model(**{name: _place(x, model) for name, x in batch.items()}, use_cache=False)


def _place(x, model):
    return x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)


def _flatten(tensors):
    return torch.cat([x.detach().flatten() for x in tensors]).double()
