"""A replay gives what the launcher would have, and whatever it cannot repeat exactly runs the launcher."""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
import triton
import triton.language as tl
from calls import assert_same_bits, outputs_and_gradients
from direct_launches import allow_direct_launches

import tigon
from tigon.ops.gated import kernels as gated_kernels
from tigon.ops.gated.activation import SILU
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.op import gated_mlp
from tigon.ops.linear.reference import Projection
from tigon.ops.spec import Draw, all_specs
from tigon.runtime import launch, replay
from tigon.runtime.device import force_limits, limits
from tigon.runtime.dispatch import INTERPRETED
from tigon.runtime.launch import describe, kernel
from tigon.runtime.replay import replayed

pytestmark = pytest.mark.skipif(bool(torch.version.hip) or torch.xpu.is_available(), reason="only NVIDIA's replay")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs the stand-in for the driver")
RECORDED = replay.ORDINARY_CALLS + 1  # calls, after which the next is replayed


@pytest.fixture
def driver(monkeypatch):
    return allow_direct_launches(monkeypatch)


@kernel()
def _add(x, x_stride, y, factor, out, count):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    total = tl.load(x + at * x_stride, at < count).to(tl.float32) * factor
    if y is not None:
        total += tl.load(y + at, at < count)
    tl.store(out + at, total, at < count)


@kernel()
def _copy_block(source, out):
    tl.store(out + tl.arange(0, 16), source.load([0]))


def add(x, y, factor, options=()):
    out = x.new_empty(x.shape)
    _add[(-(-len(x) // 8),)](x, x.stride(0), y, factor, out, len(x))
    return out


def watched(function):
    """The function replayed, and a list that grows whenever its Python runs."""
    runs = []
    return replayed(lambda *args, **keywords: runs.append(1) or function(*args, **keywords)), runs


def numbers(device, count=16, dtype=torch.float32):
    return torch.randint(-9, 9, (count,), device=device).to(dtype)


def test_a_replay_takes_new_pointers_and_allocates_anew(device, driver):
    call, runs = watched(add)
    given = [(numbers(device), numbers(device)) for _ in range(RECORDED + 3)]
    found = [call(x, y, 2.0) for x, y in given]
    assert len(runs) == RECORDED
    assert_same_bits(found, [2 * x + y for x, y in given])


CHANGES = {
    "shape": lambda x, y: (x[:12], y, 2.0, [True]),
    "stride": lambda x, y: (x.repeat(2)[::2], y, 2.0, [True]),
    "dtype": lambda x, y: (x.int(), y, 2.0, [True]),
    "alignment": lambda x, y: (x.repeat(2)[1:17], y, 2.0, [True]),
    "second-tensor": lambda x, y: (x, y.half(), 2.0, [True]),
    "none": lambda x, y: (x, None, 2.0, [True]),
    "constant": lambda x, y: (x, y, 3.0, [True]),
    "constant's-type": lambda x, y: (x, y, 2, [True]),
    "list": lambda x, y: (x, y, 2.0, [False]),
    "subclass": lambda x, y: (x.as_subclass(type("Other", (torch.Tensor,), {})), y, 2.0, [True]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_difference_in_any_trait_misses(change, device, driver):
    (call, runs), x, y = watched(add), numbers(device), numbers(device)
    for _ in range(RECORDED + 1):
        call(x, y, 2.0, [True])
    x, y, factor, options = CHANGES[change](x, y)
    found = call(x, y, factor, options)
    assert len(runs) == RECORDED + 1
    assert torch.equal(found, (x * factor + (0 if y is None else y[: len(x)])).to(x.dtype))


def test_a_tensor_on_another_device_misses(device, driver):
    (call, runs), x = watched(lambda x, unused: add(x, None, 2.0)), numbers(device)
    for other in [x] * (RECORDED + 1) + [x.to("meta")]:
        call(x, other)
    assert len(runs) == RECORDED + 1


@pytest.mark.parametrize("change", ["limits", "launch_enter_hook", "launch_exit_hook", "keyword", "current-device"])
def test_a_change_around_the_call_misses(change, device, driver, monkeypatch):
    (call, runs), x = watched(add), numbers(device)
    for _ in range(RECORDED + 1):
        call(x, x, 2.0)
    if change.endswith("hook"):
        monkeypatch.setattr(triton.knobs.runtime, change, lambda _: None)
    if change == "current-device":
        if driver is None:
            pytest.skip("needs the stand-in for the driver")
        driver.device = object()
    with force_limits(processors=3) if change == "limits" else contextlib.nullcontext():
        found = call(x, x, 2.0, **{"options": ()} if change == "keyword" else {})
    assert len(runs) == RECORDED + 1 and torch.equal(found, 3 * x)


def test_what_was_recorded_under_forced_limits_ends_with_them(device, driver):
    call, x = replayed(lambda x: add(x, None, limits(x.device).processors)), numbers(device)
    with force_limits(processors=1000):
        assert all(torch.equal(call(x), 1000 * x) for _ in range(RECORDED + 1))
    assert torch.equal(call(x), limits(device).processors * x)


@interpreted
def test_a_replay_goes_to_the_current_stream(device, driver):
    (call, runs), x = watched(add), numbers(device)
    for driver.stream in range(RECORDED + 2):
        call(x, x, 2.0)
    assert len(runs) == RECORDED and driver.streams[-2:] == [RECORDED, RECORDED + 1]


def test_arguments_that_shared_memory_when_recorded_need_not_later(device, driver):
    (call, runs), x, y = watched(add), numbers(device), numbers(device)
    for _ in range(RECORDED):
        call(x, x, 2.0)
    assert torch.equal(call(x, y, 2.0), 2 * x + y) and len(runs) == RECORDED


def test_views_scratch_and_an_argument_returned(device, driver):
    def function(x):
        scratch = add(x[4:][4:], None, 2.0)
        return add(scratch[4:], x.view(4, 4)[1], 1.0), None, x

    call, runs = watched(function)
    for _ in range(RECORDED + 2):
        found, nothing, same = call(x := numbers(device))
        assert torch.equal(found, 2 * x[12:] + x[4:8]) and nothing is None and same is x
    assert len(runs) == RECORDED


def test_an_argument_comes_back_itself_from_a_call_that_is_not_replayed(device, driver):
    call, x = replayed(lambda x: (add(x.clone(), None, 1.0), x)), numbers(device)
    assert all(call(x)[1] is x for _ in range(RECORDED + 1))


def _described(x):
    _copy_block[(1,)](describe(x, [16]), out := torch.empty_like(x))
    return out


def _filled(x):
    return add(x, torch.empty_like(x).fill_(3), 1.0)


_OUTSIDE = {}
EXACT = {
    "copy": lambda x: add(x[::2].contiguous(), None, 1.0),
    "copy-by-reshape": lambda x: add(x.view(4, 4)[:, :2].reshape(8), None, 1.0),
    "arithmetic-afterwards": lambda x: add(x, None, 1.0).add_(1),
    "view-returned": lambda x: add(x, None, 1.0)[1:],
    "chain-of-views": lambda x: add(x, None, 1.0).view(2, 8).t().view(4, 2, 2).transpose(0, 1),
    "chain-with-an-offset": lambda x: x.view(4, 4)[1:].t().mm(x[4:].view(3, 4)),
    "parts": lambda x: torch.cat([add(part, None, 2.0) for part in x.split_with_sizes([4, 12])[::-1]]),
    "one-call": lambda x: add(replay.as_one_call(lambda x: x * x.tolist()[0])(x), None, 1.0),
    "windows": lambda x: add(x, None, 1.0),
}


@pytest.mark.parametrize("name", EXACT)
def test_pytorchs_views_copies_and_matmuls_are_replayed_too(name, device, driver):
    call, runs = watched(EXACT[name])
    with force_limits(max_programs=1) if name == "windows" else contextlib.nullcontext():
        for start in range(RECORDED + 2):
            x = numbers(device, 64)[4 * start :][:16]
            assert torch.equal(call(x), EXACT[name](x))
    assert len(runs) == RECORDED


def test_a_replay_with_a_key_of_its_callers_still_checks_alignment(device, driver):
    runs, x = [], numbers(device, 17)
    call = replay.Replay(lambda args: runs.append(1) or add(args[0], None, 2.0))
    assert all(torch.equal(call([x[:16]]), 2 * x[:16]) for _ in range(RECORDED + 1))
    assert torch.equal(call([x[1:]]), 2 * x[1:]) and len(runs) == RECORDED + 1


def test_a_recording_that_has_failed_keeps_no_tensor_alive(device, driver):
    def function(x):
        temporary = weakref.ref(add(x.exp(), None, 2.0).untyped_storage())
        gc.collect()  # the interpreter leaves cycles
        return temporary() is None

    call = replayed(function)
    assert all(call(numbers(device)) for _ in range(RECORDED))


def test_a_replay_frees_each_tensor_after_its_last_use(device, driver):
    alive = []

    def function(args):
        doubled = add(args.pop(), None, 2.0)
        replay.as_one_call(lambda: alive.append(given() is not None))()
        return doubled

    call = replay.Replay(function)
    for _ in range(RECORDED + 1):
        args = [numbers(device)]
        given = weakref.ref(args[0])
        call(args)
    assert alive[-1] is False


INEXACT = {
    "fill": _filled,
    "value": lambda x: add(x, None, x.tolist()[0]),
    "address": lambda x: add(x, None, float(x.data_ptr() % 1021)),
    "tensor-from-outside": lambda x: add(x, _OUTSIDE["y"], 1.0),
    "torch-function-off": _filled,
}


@pytest.mark.parametrize("name", INEXACT)
def test_what_cannot_be_repeated_exactly_is_never_replayed(name, device, driver):
    call, runs = watched(INEXACT[name])
    around = {"torch-function-off": torch._C.DisableTorchFunction()}
    with around.get(name, contextlib.nullcontext()):
        for _ in range(RECORDED + 2):
            x, _OUTSIDE["y"] = numbers(device), numbers(device)
            assert torch.equal(call(x), INEXACT[name](x))
    assert len(runs) == RECORDED + 2


def test_a_descriptor_follows_its_tensor(device, driver):
    if not limits(device).descriptors:
        pytest.skip("needs tensor descriptors")
    call, runs = watched(_described)
    given = [numbers(device) for _ in range(RECORDED + 2)]
    assert all(torch.equal(call(x), x) for x in given)
    assert len(runs) == RECORDED


@pytest.mark.parametrize("packed", [False, True])
def test_epilogues_keep_their_bits_wherever_the_weights_lie(packed, device, driver, launched, monkeypatch):
    if not limits(device).descriptors:
        pytest.skip("needs tensor descriptors")
    monkeypatch.setattr("tigon.ops.linear.kernels.pays", lambda *_: True)
    draw = Draw(torch.bfloat16, device)
    x, weights, down = draw.normal(5, 32), draw.normal(2, 16, 32).detach(), draw.normal(32, 16)

    def results(gate_at, up_at):
        memory = weights.new_zeros(4096)
        halves = [memory[at : at + 512].view(16, 32).copy_(w) for at, w in zip((gate_at, up_at), weights, strict=True)]
        ins = [memory[gate_at : gate_at + 1024].view(32, 32)] if packed else halves
        y = gated_mlp(x, [*map(Projection, ins), Projection(down)], Gating(SILU))
        return y, *torch.autograd.grad(y.sum(), (x, down))

    expected = results(0, 512)
    assert {"tigon_gated_matmul_forward", "tigon_gated_matmul_backward"} <= {x.fn.__name__ for x in launched}
    for places in [(0, 512), (1024, 1536)] if packed else [(0, 512), (0, 2048), (2048, 0)]:
        for _ in range(RECORDED + 2):
            launched.clear()
            assert all(map(torch.equal, results(*places), expected))
        assert not launched


@interpreted
@pytest.mark.parametrize("backend", ["hip", "interpreter"])
def test_other_back_ends_launch_through_triton_in_a_replay(backend, device, monkeypatch):
    if backend == "hip":
        allow_direct_launches(monkeypatch, backend)
    (call, runs), x = watched(add), numbers(device)
    assert all(torch.equal(call(x, x, 2.0), 3 * x) for _ in range(RECORDED + 2))
    assert len(runs) == RECORDED


def test_memory_is_bounded_and_holds_no_tensor(device, driver, monkeypatch):
    monkeypatch.setattr(replay, "LAYOUTS", 4)
    call, cache = replayed(add), replay._caches[-1]
    for count in range(1, 11):
        for _ in range(RECORDED):
            x = numbers(device, count)
            storages = [weakref.ref(x.untyped_storage()), weakref.ref(call(x, x, 2.0).untyped_storage())]
        assert 1 <= len(cache) <= 4
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


@pytest.fixture
def launched(monkeypatch):
    """The launches that a launcher's Python makes."""
    seen, get = [], launch._Kernel.__getitem__
    monkeypatch.setattr(launch._Kernel, "__getitem__", lambda self, grid: seen.append(self) or get(self, grid))
    return seen


OPS = ["rms_norm", "add_rms_norm", "layer_norm", "rope", "norm_rope", "swiglu", "relu_squared"]
OPS += ["causal_conv1d", "recurrent_mixer", "fp8_linear", "attention"]


@pytest.mark.parametrize("name", OPS)
def test_ops_are_replayed_to_the_bit(name, device, driver, launched):
    spec, draw = all_specs()[name], Draw(torch.bfloat16, device)
    given = spec.sample(draw, 6)
    expected = outputs_and_gradients(spec.op, given)
    assert launched
    for _ in range(RECORDED):
        outputs_and_gradients(spec.op, spec.sample(draw, 6))
    launched.clear()
    assert_same_bits(outputs_and_gradients(spec.op, given), expected)
    assert not launched


def test_attentions_replay_serves_other_bounds(device, driver, launched):
    def call(*ends):
        draw, longest = Draw(torch.bfloat16, device), max(b - a for a, b in itertools.pairwise(ends))
        given = {name: draw.normal(12, 2, 16) for name in "qkv"} | {"sinks": draw.normal(2), "max_seqlen": longest}
        return outputs_and_gradients(tigon.attention, given | {"cu_seqlens": torch.tensor(ends, device=device)})

    expected = call(0, 11, 12)
    for _ in range(RECORDED):
        call(0, 6, 12)
    launched.clear()
    assert_same_bits(call(0, 11, 12), expected)
    assert not launched


@pytest.mark.parametrize("op", [tigon.cross_entropy, tigon.token_stats], ids=lambda op: op.__name__)
def test_losses_on_logits_are_replayed_to_the_bit(op, device, driver, launched):
    def call(seed):
        draw = Draw(torch.bfloat16, device, seed)
        given = {"logits": draw.normal(6, 50), "target": draw.integers(6, below=50)}
        return outputs_and_gradients(op, given)

    expected = call(0)
    for seed in range(RECORDED):
        call(1 + seed)
    launched.clear()
    assert_same_bits(call(0), expected)
    assert not launched


def test_a_linear_loss_keeps_its_bits_when_its_small_launches_are_replayed(device, driver, launched):
    spec, counts = all_specs()["linear_cross_entropy"], []
    with force_limits(many_classes=0, descriptors=False):
        found = []
        for seed in (0, *range(1, RECORDED + 1), 0):
            draw = Draw(torch.bfloat16, device, seed)
            given = {"hidden": draw.normal(6, 32), "linear_weight": draw.normal(50, 32)}
            found.append(outputs_and_gradients(spec.op, given | {"target": draw.integers(6, below=50)}))
            counts.append(len(launched))
            launched.clear()
    assert_same_bits(found[-1], found[0])
    assert counts[-1] < counts[0] / 2


def test_gated_backward_is_replayed_in_place(device, driver, launched):
    for _ in range(RECORDED + 1):
        d_y, gate, up = (torch.randn(5, 24, device=device) for _ in range(3))
        expected, found = [torch.empty_like(gate) for _ in range(3)], gate.new_empty(5, 48).chunk(2, 1)
        gated_kernels.backward.__wrapped__(d_y, gate, up, SILU, False, True, True, *expected)
        launched.clear()
        gated_kernels.backward(d_y, gate, up, SILU, False, True, True, *found, d_y)
        assert_same_bits([*found, d_y], expected)
    assert not launched
