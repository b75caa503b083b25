"""What the gated activations promise beyond the contract."""

import math

import pytest
import torch
from calls import assert_same_bits, outputs_and_gradients

import tigon
from tigon.ops.gated import op, reference
from tigon.ops.gated.activation import ERF, GELU, GELU_TANH, SILU, Activation
from tigon.ops.spec import Draw
from tigon.testing import assert_accurate

EVERYTHING = Activation(alpha=1.702, gate_scale=0.75, gate_limit=2.0, value_limit=1.5, up_limit=1.0, up_offset=1.0)


@pytest.fixture
def draw(device):
    return Draw(torch.bfloat16, device)


@pytest.mark.parametrize("activation", [EVERYTHING, EVERYTHING._replace(curve=ERF)])
def test_activations_that_only_patching_reaches(device, activation):
    draw = Draw(torch.float32, device)
    assert_accurate(op.gated, reference.gated, draw.normal(4, 131, scale=3.0), draw.normal(4, 131), activation)


@pytest.mark.parametrize(("clamp", "limit"), [("before", 7.0), ("after", 32.0)])  # silu(32) is 32 in fp32
def test_clamp_edges_and_nan_as_in_pytorch(device, clamp, limit):
    values = torch.tensor([limit, -limit, limit - 1, limit + 1, -limit - 1], device=device)
    gate, up = torch.cartesian_prod(values, values).T
    given = {"gate": gate.requires_grad_(), "up": up.requires_grad_(), "limit": limit, "clamp": clamp}
    found, expected = (outputs_and_gradients(f, given) for f in (tigon.swiglu, reference.swiglu))
    assert_same_bits([x == 0 for x in found], [x == 0 for x in expected])
    pair = torch.tensor([math.nan, 1.0], device=device)
    assert tigon.swiglu(pair, pair.flip(0), limit=limit, clamp=clamp).isnan().all()


def test_exact_gelu_keeps_its_relative_accuracy_in_the_tail(device):
    gate = torch.linspace(-12, 6, 1000, device=device)
    exact = gate.double() * torch.erfc(-gate.double() / math.sqrt(2)) / 2
    error = tigon.geglu(gate, torch.ones_like(gate), approximate="none") / exact - 1
    # Rounding the exponent x^2 / 2 costs that many steps of the result, and the rest a few more.
    assert (error.abs() <= (8 + gate.square()) * torch.finfo(torch.float32).eps).all()


@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_packed_input_needs_an_even_width(draw, shape):
    with pytest.raises(ValueError, match=r"gate has shape .* expected an even last axis"):
        tigon.swiglu(draw.normal(*shape))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, 1:-1], lambda x: x[:0], lambda x: x[:, :0]])
def test_packed_input_with_any_strides_and_sizes(draw, view, interleaved):
    found, expected = (lambda x, f=f: f(view(x), interleaved=interleaved) for f in (tigon.swiglu, reference.swiglu))
    assert_accurate(found, expected, draw.normal(6, 40))


def test_options_compile(draw):
    given = {"gate": draw.normal(5, 48, scale=5.0), "alpha": 1.702, "limit": 7.0, "up_offset": 1.0, "interleaved": True}
    compiled = torch.compile(tigon.swiglu, fullgraph=True, dynamic=True, backend="aot_eager")
    for options in ({}, {"limit": 3.0}):
        assert_same_bits(*(outputs_and_gradients(f, given | options) for f in (compiled, tigon.swiglu)))


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, GELU, EVERYTHING])
@pytest.mark.parametrize("layout", ["separate", "halves", "interleaved"])
def test_backward_rebuilds_the_output_over_its_gradient(draw, activation, layout):
    from tigon.ops.gated import kernels

    rows, width = (4096, 2048) if draw.device.type != "cpu" else (3, 72)  # a race needs many programs to show
    packed, interleaved = draw.normal(rows, 2 * width, scale=2.0), layout == "interleaved"
    gate, up = packed.chunk(2, -1) if layout == "separate" else (packed, None)
    y, d_y = op.gated(gate, up, activation, interleaved), draw.normal(rows, width, grad=False)
    (d_packed,) = torch.autograd.grad(y, packed, d_y)

    found = packed.new_zeros(rows, 3 * width + 16)  # the outputs lie side by side, so their rows are strided
    new_d_packed, shared, spare = found.split([2 * width, width, 16], -1)
    d_gate, d_up = new_d_packed.chunk(2, -1) if layout == "separate" else (new_d_packed, None)
    kernels.backward(shared.copy_(d_y), gate, up, activation, interleaved, True, True, d_gate, d_up, shared)
    assert_same_bits((shared, new_d_packed), (y, d_packed))
    assert not spare.any()


def test_an_output_that_would_need_a_copy_is_refused(draw):
    from tigon.ops.gated import kernels

    x = draw.normal(4, 4, grad=False)
    with pytest.raises(ValueError, match="must be dense"):
        kernels.forward(x, x, SILU, False, torch.empty_like(x).T)


def test_relu_squared_passes_nothing_back_from_its_zeros(device):
    x = torch.tensor([-2.0, 0.0, 4.0, math.nan], device=device, requires_grad=True)
    tigon.relu_squared(x).sqrt().sum().backward()  # infinite at each zero
    assert x.grad[:3].tolist() == [0, 0, 1] and x.grad[3].isnan()
