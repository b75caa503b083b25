"""`torch.nn.utils.parametrize` swaps a module's class, as `patch` does. Either may come first, and leave first."""

import pytest
from patching.compare import assert_runs_fused, assert_trains_alike
from tiny_models import tiny_model
from torch import nn
from torch.nn.utils import parametrize

import tigon


@pytest.mark.parametrize("unpatch_first", [True, False])
@pytest.mark.parametrize("patch_first", [True, False])
def test_a_parametrised_head(patch_first, unpatch_first, pytorch_path):
    plain, patched = tiny_model(), tiny_model()
    if patch_first:
        tigon.patch(patched)
    for model in (plain, patched):
        parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
    if not patch_first:
        tigon.patch(patched)
    assert_runs_fused(patched)
    assert_trains_alike(patched, plain)

    if unpatch_first:
        tigon.unpatch(patched)
    for model in (plain, patched):
        parametrize.remove_parametrizations(model.lm_head, "weight")
    assert_trains_alike(patched, plain)
    if not unpatch_first:
        assert_runs_fused(patched)
        tigon.unpatch(patched)
    assert type(patched.lm_head) is nn.Linear
