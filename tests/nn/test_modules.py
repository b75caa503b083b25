"""The training modules take torch.nn's state, and then give its results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune

import tigon.nn
from tigon.ops.spec import Draw
from tigon.testing import assert_accurate


def assert_same_as(theirs, ours, draw, *inputs):
    ours.load_state_dict(theirs.state_dict())
    state = {name: draw.normal(*x.shape, scale=0.3) for name, x in theirs.named_parameters()}
    calls = [lambda state, *inputs, module=module: functional_call(module, state, inputs) for module in (ours, theirs)]
    assert_accurate(*calls, state, *inputs)


@pytest.fixture
def draw(device):
    return Draw(torch.float32, device)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    ("shape", "options"), [(24, {}), ((5, 24), {"eps": 1e-2}), (24, {"elementwise_affine": False})]
)
def test_norms(name, shape, options, draw):
    theirs, ours = (getattr(home, name)(shape, **options) for home in (nn, tigon.nn))
    assert_same_as(theirs, ours, draw, draw.normal(3, 5, 24, scale=3e-3))


@pytest.mark.parametrize(("name", "arguments"), [("GroupNorm", (5, 10, 1e-2)), ("Softmax", (1,))])
def test_other_modules_of_torch(name, arguments, draw):
    theirs, ours = (getattr(home, name)(*arguments) for home in (nn, tigon.nn))
    assert_same_as(theirs, ours, draw, draw.normal(3, 10, 7, scale=0.1))


def rms(x):
    return F.rms_norm(x, x.shape[-1:], eps=0.1)


@pytest.mark.parametrize(
    ("module", "formula", "state"),
    [
        (tigon.nn.ReLUSquared(), lambda x: x.relu() ** 2, []),
        (tigon.nn.Sparsemax(dim=0), lambda x: torch.stack([x[0] - x[1] + 1, x[1] - x[0] + 1]).clamp(0, 2) / 2, []),
        (tigon.nn.DyT(8, 0.25), lambda x: (x / 4).tanh(), ["alpha", "weight", "bias"]),
        (tigon.nn.PolyNorm(0.1), lambda x: (rms(x**3) + rms(x**2) + rms(x)) / 3, ["weight", "bias"]),
        (
            tigon.nn.ModulatedRMSNorm(8, 0.1, offset=1.0),
            lambda x, a, b: rms(x) * (1 + a) + b,
            ["weight"],
        ),
    ],
)
def test_a_new_module_computes_its_formula(module, formula, state, draw):
    inputs = [draw.normal(2, 8) for _ in range(formula.__code__.co_argcount)]
    torch.testing.assert_close(module.to(draw.device)(*inputs), formula(*inputs))
    assert list(module.state_dict()) == state


def test_rms_norms_default_eps_is_pytorchs_in_16_bits_too(device):
    x = torch.full((8,), 2.0**-12, dtype=torch.bfloat16, device=device)
    assert torch.equal(tigon.nn.RMSNorm(8, elementwise_affine=False)(x), F.rms_norm(x, (8,)))


def test_a_norm_refuses_another_shape():
    with pytest.raises(ValueError, match=r"input has shape \[4, 6\]; expected it to end in \[6, 4\]"):
        tigon.nn.LayerNorm((6, 4))(torch.ones(4, 6))


class PlainMLP(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(16, 40), nn.Linear(16, 40), nn.Linear(40, 16)
        self.activation = activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize(("name", "module"), [("silu", nn.SiLU()), ("gelu", nn.GELU()), ("gelu_tanh", nn.GELU("tanh"))])
def test_gated_mlp(name, module, draw):
    assert_same_as(PlainMLP(module), tigon.nn.GatedMLP(16, 40, activation=name, bias=True), draw, draw.normal(7, 16))


def test_gated_mlp_refuses_an_unknown_activation():
    with pytest.raises(ValueError, match="activation is 'relu'"):
        tigon.nn.GatedMLP(4, 4, activation="relu")


class PlainLoss(nn.CrossEntropyLoss):
    def __init__(self, **options):
        super().__init__(**options)
        self.linear = nn.Linear(16, 30)

    def forward(self, hidden, target):
        return super().forward(5 * torch.tanh(2 * self.linear(hidden) / 5), target)


def test_linear_cross_entropy_loss(draw):
    options = {"weight": draw.uniform(30), "reduction": "none", "ignore_index": 2, "label_smoothing": 0.1}
    ours = tigon.nn.LinearCrossEntropyLoss(16, 30, bias=True, logit_scale=2.0, softcap=5.0, **options)
    assert_same_as(PlainLoss(**options), ours, draw, draw.normal(12, 16), torch.arange(12, device=draw.device))


def test_the_loss_passes_on_its_z_loss(pytorch_path):
    loss = tigon.nn.LinearCrossEntropyLoss(4, 8, z_loss=0.5)
    expected = torch.tensor(8.0).log() + 0.5 * torch.tensor(8.0).log() ** 2
    torch.testing.assert_close(loss(torch.zeros(2, 4), torch.zeros(2, dtype=torch.long)), expected)


def test_the_loss_refuses_a_head_that_it_would_pass_by():
    loss = tigon.nn.LinearCrossEntropyLoss(4, 8)
    loss.linear = nn.Sequential(loss.linear)
    with pytest.raises(TypeError, match="linear is a Sequential"):
        loss(torch.zeros(2, 4), torch.zeros(2, dtype=torch.long))


@pytest.mark.parametrize("add_hook", [nn.utils.spectral_norm, lambda linear: prune.identity(linear, "bias")])
def test_the_loss_refuses_a_head_whose_hook_computes_a_tensor(add_hook):
    loss = tigon.nn.LinearCrossEntropyLoss(4, 8, bias=True)
    add_hook(loss.linear)
    with pytest.raises(TypeError, match="that a hook computes"):
        loss(torch.zeros(2, 4), torch.zeros(2, dtype=torch.long))


def test_the_loss_trains_a_parametrized_head(pytorch_path):
    loss = tigon.nn.LinearCrossEntropyLoss(4, 8, dtype=torch.float64)
    parametrizations.weight_norm(loss.linear)
    hidden, target, parameters = torch.randn(6, 4, dtype=torch.float64), torch.arange(6), list(loss.parameters())
    expected = torch.autograd.grad(F.cross_entropy(loss.linear(hidden), target), parameters)
    torch.testing.assert_close(torch.autograd.grad(loss(hidden, target), parameters), expected)
