"""TRL's fused head on a sharded model, for `ranks.py`. TRL reads the head's weight outside the head's hooks."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from stacks.trl_runs import engine_calls, installed
from tiny_models import tiny_batch, tiny_model
from trl.trainer.utils import add_fused_lm_head

import tigon


def check(wrap, device, *, zero3=False, tied=False):
    """Two steps of a model whose head has a bias, against plain TRL in the same stack."""

    def steps(model):
        add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
        stack, found = wrap(model), []
        for step in range(2):
            batch = tiny_batch(2, 6, seed=10 * step + dist.get_rank(), device=device)
            output = stack.model(**batch, fused_lm_head=True)
            stack.backward(output.loss - 0.3 * output.entropy.mean())
            found.append(stack.gradients() | {"log_probs": output.log_probs})
            stack.update()
        return found

    plain = tiny_model("phi", num_hidden_layers=1, tie_word_embeddings=tied).to(device)
    tigon.patch(patched := copy.deepcopy(plain))
    # `Trainer` would have told transformers, which TRL asks.
    with mock.patch("transformers.integrations.deepspeed.is_deepspeed_zero3_enabled", return_value=zero3):
        expected = steps(plain)
        with installed(), engine_calls() as calls:
            torch.testing.assert_close(steps(patched), expected)
    assert (calls.tigon.call_count, calls.trl.call_count) == (2, 0)
