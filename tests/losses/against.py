"""Compares a formula with another form of it."""

import torch


def assert_agree(found, expected, leaves):
    """Each is a loss and then metrics. The bounds are for peers that hold constants or logits in fp32."""

    def with_gradients(results):
        flat = [*results, *torch.autograd.grad(results[0], leaves, retain_graph=True)]
        return [torch.as_tensor(x).detach().double() for x in flat]

    found, expected = with_gradients(found), with_gradients(expected)
    assert all(gradient.any() for gradient in expected[-len(leaves) :])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def ids(options):
    return ",".join(f"{name}={value}" for name, value in options.items()) or "defaults"


class Rollout:
    """Six ragged sequences, whose ratios fall on both sides of every bound, by token and by sequence."""

    def __init__(self, logprobs):
        draw = torch.Generator().manual_seed(0)

        def normal():
            return torch.randn(6, 9, generator=draw, dtype=logprobs.dtype)

        self.mask = (torch.arange(9) < torch.tensor([9, 5, 7, 8, 3, 6])[:, None]).long()
        self.advantages = logprobs.new_tensor([1.0, -0.7, 0.4, -1.5, 0.8, -0.3])
        drift = logprobs.new_tensor([0.5, -0.5, 0.0, 0.9, -0.3, 0.0])[:, None]
        self.old = logprobs.detach() - drift - 0.3 * normal()
        self.old[0, 0] -= 2
        self.ref = logprobs.detach() + 0.5 * normal()
        self.log_inference_ratio = 0.3 * normal()
