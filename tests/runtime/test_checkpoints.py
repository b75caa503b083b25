"""Under a checkpoint, a fused layer's node saves one bundle in place of its tensors."""

import gc
import weakref

import pytest
import torch
from patching.compare import patched_copy
from tiny_models import tiny_batch, tiny_model
from torch.utils.checkpoint import CheckpointError, checkpoint, set_checkpoint_early_stop

from tigon.ops.layer import segment

pytestmark = pytest.mark.usefixtures("pytorch_path")


@pytest.fixture
def bundled(monkeypatch):
    """Weak references to the storage of each tensor in a second pass's bundle."""
    found, bundle = [], segment.bundle

    def noting(tensors, is_second_pass):
        found.extend(weakref.ref(x.untyped_storage()) for x in tensors if is_second_pass and x is not None)
        return bundle(tensors, is_second_pass)

    monkeypatch.setattr(segment, "bundle", noting)
    return found


def checkpointed(device):
    model = tiny_model(use_cache=False).to(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return patched_copy(model)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stops_early", [False, True])
def test_each_backward_has_the_bits_of_a_step_without_checkpoints(nested, stops_early, device, bundled):
    model, ids = checkpointed(device), tiny_batch(device=device)["input_ids"]
    weights = list(model.model.parameters())

    def run():
        return model.model(input_ids=ids).last_hidden_state.sin().sum()

    with set_checkpoint_early_stop(stops_early):
        loss = checkpoint(run, use_reentrant=False) if nested else run()
    first, second = torch.autograd.grad(loss, weights, retain_graph=True), torch.autograd.grad(loss, weights)
    assert bundled
    model.gradient_checkpointing_disable()
    for expected, *found in zip(torch.autograd.grad(run(), weights), first, second, strict=True):
        assert all(torch.equal(x, expected) for x in found)


@pytest.mark.parametrize("stops_early", [False, True])
def test_backward_frees_the_activations_with_no_garbage_collection(stops_early, device, bundled):
    model = checkpointed(device)
    with set_checkpoint_early_stop(stops_early):
        loss = model(**tiny_batch(device=device)).loss
    gc.disable()
    try:
        loss.backward()
        alive = {id(storage) for each in bundled if (storage := each()) is not None}
    finally:
        gc.enable()
    assert bundled and alive <= {id(x.untyped_storage()) for x in model.parameters()}


def test_a_second_pass_that_saves_other_shapes_raises(device):
    mlp, lengths = patched_copy(tiny_model().to(device)).model.layers[0].mlp, iter([6, 3])
    x = torch.randn(6, 32, device=device, requires_grad=True)
    y = checkpoint(lambda x: mlp(x[: next(lengths)]), x, use_reentrant=False)
    with pytest.raises(CheckpointError, match="different metadata"):
        y.sum().backward()
