"""What `assert_accurate` accepts as arguments and outputs, and what it leaves alone."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tigon.ops.spec import Draw
from tigon.testing import assert_accurate
from tigon.testing.accuracy import Yardstick


@pytest.fixture
def draw(device):
    return Draw(torch.bfloat16, device)


def sine(x):
    return x.float().sin().to(x.dtype)


def sine_with(backward):
    """`sine`, with `backward(x, upstream)` for its gradient."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return sine(x)

        @staticmethod
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

    return Sine.apply


def sine_gradient(x, upstream):
    return (x.float().cos() * upstream).to(x.dtype)


class Stats(NamedTuple):
    loss: torch.Tensor
    z_loss: torch.Tensor | None
    accuracy: torch.Tensor
    predicted: torch.Tensor


def stats(logits, target, weight=None, *, smoothing=0.0):
    predicted = logits.argmax(-1)
    loss = F.cross_entropy(logits.float(), target, weight, label_smoothing=smoothing)
    return Stats(loss, None, (predicted == target).float().mean(), predicted)


def test_takes_integer_scalar_and_optional_arguments_and_named_outputs(draw):
    arguments = draw.normal(16, 40), draw.integers(16, below=40), None
    result = Yardstick(stats, arguments, {"smoothing": 0.1}).check(lambda *a, **k: tuple(stats(*a, **k)))
    assert result.passed
    names = ["output.loss", "output.accuracy", "output.predicted", "gradient of logits"]
    assert [verdict.name for verdict in result.verdicts] == names


def test_passes_on_keywords_named_like_its_own_parameters(draw):
    def add(fn, reference):
        return fn + reference

    assert_accurate(add, add, fn=draw.normal(4), reference=draw.normal(4))


def test_finds_tensors_inside_lists(draw):
    def second_frozen(parts):
        return torch.cat([parts[0], parts[1].detach()])

    with pytest.raises(AssertionError, match=r"gradient of args\[0\]\[1\]: is missing"):
        assert_accurate(second_frozen, torch.cat, [draw.normal(4), draw.normal(4)])


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 8), (8, 0)])
def test_takes_empty_and_scalar_tensors(draw, shape):
    def signed(x):
        return sine(x), x > 0, x.detach().round()

    assert_accurate(signed, signed, draw.normal(*shape))


def test_reports_a_wrong_scalar(draw):
    with pytest.raises(AssertionError, match=r"at \[\]: got"):
        assert_accurate(lambda x: sine(x) + 1, sine, draw.normal())


def test_a_tensor_passed_twice_is_one_input(draw):
    def square(a, b):
        assert a is b
        return a * b

    x = draw.normal(32)
    assert_accurate(square, square, x, x)
    with pytest.raises(AssertionError, match="gradient of a"):
        assert_accurate(lambda a, b: a * b.detach(), square, x, x)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, 1:], lambda x: x[::2, ::3], lambda x: x[1].expand(5, -1)]
)
def test_copies_keep_their_layout(draw, view):
    x = view(draw.normal(8, 12))

    def probe(copy):
        assert copy.data_ptr() != x.data_ptr()
        assert (copy.stride(), copy.storage_offset()) == (x.stride(), x.storage_offset())
        assert copy.data_ptr() % 64 == x.data_ptr() % 64
        return sine(copy)

    assert_accurate(probe, sine, x)


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_masked_logits_do_not_blind_the_check(draw, masked):
    def log_softmax(x):
        return x.float().log_softmax(-1)

    x = draw.normal(8, 64).masked_fill(draw.uniform(8, 64) < 0.3, masked)
    assert_accurate(lambda x: x.float() - x.float().logsumexp(-1, keepdim=True), log_softmax, x)
    with pytest.raises(AssertionError, match="output: max_z"):
        assert_accurate(lambda x: log_softmax(x) + 1e-2, log_softmax, x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: sine(x).float(), r"output: is torch.float32 \[4, 8\].*reference's is torch.bfloat16"),
        (lambda x: sine(x)[None], r"output: is torch.bfloat16 \[1, 4, 8\]"),
        (lambda x: None, "output: is None"),
        (lambda x: (sine(x), x), "output: has 2 members"),
        (lambda x: sine(x).detach(), "output: does not require grad"),
        (sine_with(lambda x, upstream: None), "gradient of x: is missing"),
        (sine_with(lambda x, upstream: x.cos()), "gradient of x: max_z"),
        (sine_with(lambda x, upstream: upstream.data.copy_(sine_gradient(x, upstream))), "upstream.*overwritten"),
        (sine_with(lambda x, upstream: x.data.copy_(sine_gradient(x, upstream))), "input x: was overwritten"),
        (sine_with(lambda x, upstream: sine_gradient(x, upstream) + 0 * torch.empty_like(x)), "NaN.*32 of 32"),
    ],
)
def test_names_what_is_wrong(draw, fn, message):
    x = draw.normal(4, 8)
    before = x.detach().clone()
    with pytest.raises(AssertionError, match=message):
        assert_accurate(fn, sine, x)
    assert torch.equal(x, before)


def test_notices_a_write_between_the_rows_of_an_input(draw):
    def overrun(x):
        x.data.as_strided((9,), (1,))[8] += 1
        return sine(x)

    with pytest.raises(AssertionError, match="input x: was overwritten"):
        assert_accurate(overrun, sine, draw.normal(4, 12)[:, :8])


def test_an_unused_input_may_get_zeros_or_nothing(draw):
    def first(x, unused):
        return sine(x)

    yardstick = Yardstick(first, (draw.normal(8), draw.normal(8)), {})
    assert yardstick.check(first).passed
    assert yardstick.check(lambda x, unused: sine(x) + 0 * unused).passed
    assert "gradient of unused" in yardstick.check(lambda x, unused: sine(x) + (unused - unused.detach())).message


@pytest.mark.parametrize("reference", [lambda x: None, lambda x: 1.0, lambda x: torch.fft.fft(x.float())])
def test_refuses_a_reference_that_gives_nothing_to_judge(draw, reference):
    with pytest.raises(TypeError, match="reference must return"):
        assert_accurate(reference, reference, draw.normal(8))


def test_refuses_a_module_whose_weight_gradient_it_would_not_see(device):
    layer, x = torch.nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device)
    with pytest.raises(ValueError, match="not among its arguments"):
        assert_accurate(layer, layer, x)

    def call(parameters, x):
        return torch.func.functional_call(layer, parameters, x)

    assert_accurate(call, call, dict(layer.named_parameters()), x)
    assert_accurate(layer.requires_grad_(False), layer, x)


def test_leaves_global_state_and_gradients_alone(draw):
    def restless(x):
        torch.rand(1)
        return sine(x)

    leaf, state = draw.normal(8), torch.get_rng_state()
    assert_accurate(restless, restless, leaf)
    assert_accurate(restless, restless, 2 * leaf)
    assert leaf.grad is None
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_seed_alone_decides_the_result(draw):
    x = draw.normal(64)
    first, again, other = (Yardstick(sine, (x,), {}, seed=seed).check(sine) for seed in (0, 0, 1))
    assert first == again != other


def test_the_upstream_gradient_is_not_the_input_drawn_again(draw):
    def backward(x, upstream):
        assert not torch.equal(x, upstream)
        return sine_gradient(x, upstream)

    assert_accurate(sine_with(backward), sine, draw.normal(64))


@pytest.mark.parametrize("ambient", [torch.no_grad, torch.inference_mode])
def test_checks_gradients_where_they_are_switched_off(draw, ambient):
    x = draw.normal(32)
    with ambient():
        assert_accurate(sine_with(sine_gradient), sine, x)
        with pytest.raises(AssertionError, match="gradient of x"):
            assert_accurate(sine_with(lambda x, upstream: upstream), sine, x)


def test_only_forward_runs_under_autocast_and_nothing_under_a_dispatch_mode(draw, device):
    seen = []

    def note(*_):
        seen.append((torch.is_autocast_enabled(device.type), is_in_torch_dispatch_mode()))

    def linear(x, weight):
        note()
        x.register_hook(note)
        return F.linear(x, weight)

    with torch.autocast(device.type, torch.bfloat16):
        assert_accurate(linear, F.linear, draw.normal(16, 32), draw.normal(24, 32, dtype=torch.float32))
    assert seen == [(True, False), (False, False)]


def test_casts_and_constants_in_a_reference_do_not_narrow_the_float64_run(device):
    draw = Draw(torch.float32, device)
    weight = draw.normal(32, 32, grad=False)

    def project(x):
        return x.float() @ weight

    x = draw.normal(8, 32, grad=False)
    exact = x.double() @ weight.double()
    (verdict,) = Yardstick(project, (x,), {}).check(project).verdicts
    assert verdict.reference_error == pytest.approx(float((project(x) - exact).norm() / exact.norm()))
