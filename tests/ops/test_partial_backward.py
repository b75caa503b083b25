"""Backward skips work for frozen inputs and unused outputs. What is left must be right, also where rows span blocks."""

import pytest
import torch
from calls import tensors, trained, with_gradients_for

from tigon.ops.spec import Draw, kernel_specs
from tigon.runtime.device import CRAMPED, force_limits

SPECS = kernel_specs()


def assert_each_path_stands_alone(op, given):
    """From each output to each input: as when all inputs train, and the other outputs send back zeros."""
    outputs = {at: y for at, y in enumerate(tensors(op(**given))) if y.requires_grad}
    upstream = {at: torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y) for at, y in outputs.items()}
    expected = {}
    for used in outputs:
        sent = [d_y * (at == used) for at, d_y in upstream.items()]
        found = torch.autograd.grad([*outputs.values()], [*trained(given).values()], sent, retain_graph=True)
        expected[used] = dict(zip(trained(given), found, strict=True))

    for name in trained(given):
        alone = with_gradients_for(given, [name])
        results = tensors(op(**alone))
        for used in outputs:
            found = torch.zeros_like(alone[name])
            if results[used].requires_grad:
                options = {"retain_graph": True, "materialize_grads": True}
                (found,) = torch.autograd.grad(results[used], alone[name], upstream[used], **options)
            torch.testing.assert_close(found, expected[used][name], msg=f"output {used} to {name}: {{}}".format)


@pytest.mark.parametrize("name", ["add_rms_norm", "rope", "norm_rope", "normed_projections"])
def test_one_output_used_and_one_input_trained(name, device):
    with force_limits(**CRAMPED):
        assert_each_path_stands_alone(SPECS[name].op, SPECS[name].sample(Draw(torch.float32, device), 3))
