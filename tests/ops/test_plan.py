"""Plans for a linear loss at real sizes, made on the meta device."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tigon.ops.linear_loss import plan
from tigon.ops.linear_loss.problem import ALIGNMENT, Problem
from tigon.runtime.device import Limits

DEVICE = Limits(processors=132)


@pytest.fixture(autouse=True, scope="module")
def _on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "limits", lambda device: DEVICE)
        yield


def problem(tokens, hidden_size, classes, budget=None, summed=True, frozen=False, weight_dtype=torch.bfloat16):
    hidden, weight = (torch.empty(n, hidden_size, dtype=torch.bfloat16, device="meta") for n in (tokens, classes))
    unused = dict.fromkeys(Problem._fields)
    wanted = {"want_hidden": True, "want_weight": not frozen, "weight_dtype": weight_dtype, "kernels": True}
    return Problem(**unused | wanted | {"hidden": hidden, "weight": weight, "summed": summed, "memory_budget": budget})


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.integers(1, 100_000),
    st.integers(1, 16384),
    st.integers(1, 300_000),
    st.integers(0, 2**33),
    st.sampled_from([torch.bfloat16, torch.float32]),
)
@example(8192, 4096, 128256, 0, torch.bfloat16)
@example(4096, 4096, 128256, 2**31, torch.bfloat16)
def test_hosted_logits_are_read_before_their_place_is_written(tokens, hidden_size, classes, budget, weight_dtype):
    chosen = plan.choose(problem(tokens, hidden_size, classes, budget, summed=False, weight_dtype=weight_dtype))
    row, done, free = hidden_size * weight_dtype.itemsize // 2, 0, 0
    for block, offset in chosen.borrowed:
        assert block.start == done < block.stop and block.stop % plan.class_step(DEVICE) == 0
        assert offset % ALIGNMENT == 0 and offset >= max(free, block.stop * row)
        done, free = block.stop, offset + tokens * (block.stop - block.start)
    assert free <= classes * row and done == chosen.kept.start <= chosen.kept.stop <= classes
    assert chosen.kept.stop == classes or chosen.kept.stop % plan.class_step(DEVICE) == 0

    spare = max(budget, 8192 * 8192 * 2)
    assert 2 * tokens * (chosen.kept.stop - chosen.kept.start) <= spare
    assert 0 < 2 * chosen.tile[0] * chosen.tile[1] <= spare and chosen.tile[1] % plan.class_step(DEVICE) == 0


def test_default_memory_does_not_grow_with_the_tokens():
    chunks = {plan.choose(problem(tokens, 4096, 128256)).chunk for tokens in (2**15, 2**17, 2**20)}
    assert chunks == {4096}


def test_few_tokens_fit_inside_the_weight_gradient():
    chosen = plan.choose(problem(2048, 4096, 128256))
    assert chosen.kept.stop == 128256 and chosen.kept.start > 0.8 * 128256


def test_a_frozen_head_never_recomputes():
    assert isinstance(plan.choose(problem(8192, 4096, 128256, budget=0, summed=False, frozen=True)), plan.ByToken)
