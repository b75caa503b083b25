"""Layers are recognised by what they compute, and near misses are left alone."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from patching.compare import fused_calls
from torch import nn

import tigon

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("ignore:tigon.patch fused nothing")]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_call(patched, plain, *args, fused, **kwargs):
    with fused_calls() as calls:
        actual = patched(*args, **kwargs)
    torch.testing.assert_close(actual, plain(*args, **kwargs))
    assert bool(calls) == fused


def patched_and_plain(module):
    plain = copy.deepcopy(module)
    assert tigon.patch(module, loss=False).skipped == {}
    return module, plain


def assert_left_alone(module, reason):
    cls = type(module)
    assert reason in tigon.patch(module, loss=False).skipped[""]
    assert type(module) is cls


class Scaler(nn.Module):
    """A norm that is not called one."""

    def __init__(self, formula, width=16):
        super().__init__()
        self.formula, self.epsilon, self.gain = formula, 1e-5, nn.Parameter(randn(width))

    def forward(self, x):
        return self.formula(self, x)

    def normed(self, x):
        return x.float() * self.inverse_rms(x)

    def inverse_rms(self, x):
        return (x.float().pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()


def early(m, x):
    return m.gain * m.normed(x).to(x.dtype)


def late(m, x):
    return (m.gain * m.normed(x)).to(x.dtype)


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return late(m, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Scaler(early),
        lambda: Scaler(late),
        lambda: Scaler(lambda m, x: ((1 + m.gain.float()) * m.normed(x)).to(x.dtype)),
        lambda: nn.RMSNorm(16, eps=1e-5, elementwise_affine=False),
    ],
    ids=["early", "late", "offset", "no weight"],
)
def test_norms_are_fused(build, dtype):
    assert_same_call(*patched_and_plain(build()), randn(3, 16).to(dtype), fused=True)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda m, x: late(m, x).clamp(-1e4, 1e4), "calls clamp"),
        (lambda m, x: late(m, x) if x.mean() < 1e9 else x, "calls lt"),
        (lambda m, x: (m.gain * x * m.inverse_rms(x).detach()).to(x.dtype), "gradients"),
        (lambda m, x: (m.gain.detach() * m.normed(x)).to(x.dtype), "gradients"),
        (lambda m, x: late(m, x + -1 * x.mean(-1, keepdim=True)), "values"),
        (lambda m, x: (m.gain * m.normed(x.view(*x.shape[:-1], 2, 8)).flatten(-2)).to(x.dtype), "values"),
        (lambda m, x: late(m, x) * (1 if m.training else 2), "values"),
        (lambda m, x: m.gain * m.normed(x), "rounds"),
        (counting, "changes its attributes"),
        (lambda m, x: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["clamp", "branch", "detach", "detached gain", "centred", "groups", "mode", "fp32 result", "state", "error"],
)
def test_near_norms_are_left_alone(formula, reason):
    assert_left_alone(Scaler(formula), reason)


def test_instances_of_one_class_are_judged_by_their_own_settings():
    report = tigon.patch(nn.Sequential(Scaler(late), Scaler(counting), Scaler(late)), loss=False)
    assert (report.fused["norms"], list(report.skipped)) == (["0", "2"], ["1"])


def test_equal_layers_are_probed_once():
    def probe_calls(depth):
        calls = []

        def formula(m, x):
            calls.append(None)
            return late(m, x)

        tigon.patch(nn.Sequential(*[Scaler(formula) for _ in range(depth)]))
        return len(calls)

    assert probe_calls(10) == probe_calls(1) > 0


def test_a_norm_follows_a_later_change_of_eps():
    patched, plain = patched_and_plain(Scaler(late))
    patched.epsilon = plain.epsilon = 0.5
    assert_same_call(patched, plain, randn(3, 16), fused=True)


def test_a_norm_serves_other_calls_with_its_own_code():
    patched, plain = patched_and_plain(Scaler(late))
    assert_same_call(patched, plain, x=randn(3, 16), fused=False)
    assert_same_call(patched, plain, randn(3, 1), fused=False)
    assert_same_call(patched, plain, torch.arange(16), fused=False)


def test_a_forward_set_on_the_instance_is_respected():
    norm = Scaler(late)
    norm.forward = lambda x: x
    assert_left_alone(norm, "replaced its forward")


class Block(nn.Module):
    def __init__(self, formula, packed=False):
        super().__init__()
        self.formula, self.act = formula, nn.SiLU()
        self.a = nn.Linear(8, 24 if packed else 12)
        self.b = None if packed else nn.Linear(8, 12)
        self.out = nn.Linear(12, 8)

    def forward(self, x):
        return self.formula(self, x)


def gated(m, x):
    return m.out(m.act(m.a(x)) * m.b(x))


def packed_up_first(m, x):
    up, gate = m.a(x).chunk(2, -1)
    return m.out(F.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize(
    ("formula", "packed"),
    [(gated, False), (lambda m, x: m.out(m.a(x) * m.act(m.b(x))), False), (packed_up_first, True)],
    ids=["gate first", "up first", "packed"],
)
def test_gated_mlps_are_fused(formula, packed):
    assert_same_call(*patched_and_plain(Block(formula, packed)), randn(3, 8), fused=True)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda m, x: m.out(m.act(m.a(x).clamp(max=1e4)) * m.b(x)), "calls clamp"),
        (lambda m, x: F.dropout(gated(m, x), 0.01, m.training), "calls"),
        (lambda m, x: m.out(F.gelu(m.a(x)) * m.b(x)), "neither"),
        (lambda m, x: m.out(m.act(m.a(x)).detach() * m.b(x)), "neither"),
        (lambda m, x: m.out(m.act(m.a(x).float()) * m.b(x)), "changes dtype"),
        (lambda m, x: gated(m, x) + x, "more than gate"),
        (lambda m, x: gated(m, x.detach()), "more than gate"),
        (lambda m, x: m.out(m.act(m.a(x)) * m.a(x)), "each projection once"),
    ],
    ids=["clamp", "dropout", "exact gelu", "detach", "upcast", "residual", "detached input", "unused projection"],
)
def test_near_mlps_are_left_alone(formula, reason):
    assert_left_alone(Block(formula), reason)


def test_an_activation_that_is_hooked_or_replaced_later_is_called():
    patched, plain = patched_and_plain(Block(gated))
    for block in (patched, plain):
        block.act.register_forward_hook(lambda module, args, output: output + 1)
    assert_same_call(patched, plain, randn(3, 8), fused=False)
    patched.act = plain.act = nn.ReLU()
    assert_same_call(patched, plain, randn(3, 8), fused=False)


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def turn_neighbours(x, cos, sin):
    return x * cos[:, None] + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin[:, None]


def apply_rotary(q, k, cos, sin):
    return turn_halves(q, cos, sin), turn_halves(k, cos, sin)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return [2 * x for x in function(*args)]

    return wrapper


class Attention(nn.Module):
    @doubled
    def forward(self, q, k, cos, sin):
        return apply_rotary(q, k, cos, sin)


def test_rotary_is_fused_under_its_decorators_and_only_for_calls_that_fit():
    patched, plain = patched_and_plain(Attention())
    q, k, cos, sin = randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(1, 5, 8).cos(), randn(1, 5, 8).sin()
    assert_same_call(patched, plain, q, k, cos, sin, fused=True)
    assert_same_call(patched, plain, q, k, cos[:, :1], sin[:, :1], fused=False)  # broadcast over tokens
    assert_same_call(patched, plain, q.bfloat16(), k.bfloat16(), cos, sin, fused=False)  # promoted to fp32


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, cos, sin: (turn_neighbours(q, cos, sin), turn_neighbours(k, cos, sin)),
        lambda q, k, cos, sin: (turn_halves(q, cos, -sin), turn_halves(k, cos, -sin)),
        lambda q, k, cos, sin: (turn_halves(q, cos, sin), k),
        lambda q, k, cos, sin: (turn_halves(q, cos, sin), turn_halves(k.detach(), cos, sin)),
    ],
    ids=["interleaved", "backwards", "queries only", "detach"],
)
def test_near_rotations_are_left_alone(function, monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary", function)
    assert_left_alone(Attention(), "not a rotation")
