"""What the contract does not ask of attention: its bounds, its definition, and each of its paths."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from calls import assert_same_bits, outputs_and_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tigon
from tigon.ops.attention import flash, plain, reference
from tigon.ops.attention.op import attend
from tigon.ops.attention.spec import inputs
from tigon.ops.spec import Draw
from tigon.runtime.device import CRAMPED, force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate

CPU = torch.device("cpu")


class LargestTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 3])
def test_the_reference_is_pytorchs_attention_under_a_mask(causal, window):
    given = inputs((5, 0, 7), 4, 2, 8, 6, causal=causal, window=window)(Draw(torch.float64, CPU))
    i, j = torch.arange(12)[:, None], torch.arange(12)
    mask = ((i < 5) == (j < 5)) & ((j <= i) | (not causal)) & ((i - j).abs() < (window or 12))
    expected = F.scaled_dot_product_attention(*(given[x].transpose(0, 1) for x in "qkv"), mask, enable_gqa=True)
    torch.testing.assert_close(reference.attention(**given), expected.transpose(0, 1))


def test_the_reference_caps_the_scores_and_not_the_sinks():
    given = inputs((6,), 2, 2, 8, sink_mean=3.0, softcap=1.5, causal=False)(Draw(torch.float64, CPU))
    q, k, v = (given[x].transpose(0, 1) for x in "qkv")
    logits = torch.cat([1.5 * (q @ k.mT / 8**0.5 / 1.5).tanh(), given["sinks"].view(2, 1, 1).expand(2, 6, 1)], -1)
    torch.testing.assert_close(reference.attention(**given), (logits.softmax(-1)[..., :-1] @ v).transpose(0, 1))


@pytest.mark.parametrize("bounds", [[1, 4, 9], [0, 4, 8], [0, 4, 10], [0, 5, 4, 9], [0], [0, 2**32 + 4, 9]], ids=str)
def test_wrong_bounds_raise_on_the_cpu(bounds):
    given = inputs((4, 5), 1, 1, 16)(Draw(torch.float32, CPU))
    with pytest.raises(ValueError, match=r"^cu_seqlens is .+; expected "):
        tigon.attention(**given | {"cu_seqlens": torch.tensor(bounds)})


def test_a_sequence_past_max_seqlen_raises_on_the_cpu():
    with pytest.raises(ValueError, match=r"^max_seqlen is 4; expected at least 5"):
        tigon.attention(**inputs((4, 5), 1, 1, 16, max_seqlen=4)(Draw(torch.float32, CPU)))


@pytest.mark.gpu
def test_wrong_bounds_assert_on_the_device():
    program = """
import torch, tigon
x = torch.ones(9, 1, 16, device="cuda")
print(tigon.attention(x, x, x, torch.tensor([0, 5, 4, 9], device="cuda"), 9).sum().item())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert run.returncode and "cu_seqlens is wrong" in run.stderr


@pytest.mark.parametrize("bounds", [[-50, 9], [0, 500], [7, 2, 9], [2**31 - 1, -(2**31), 3]], ids=str)
def test_unchecked_bounds_keep_the_kernels_inside_their_tensors(bounds, device):
    from tigon.ops.attention import launchers

    x, memory = torch.ones(9, 1, 16, device=device), torch.zeros(1200, 1, 16, device=device)
    cu_seqlens, lse = torch.tensor(bounds, dtype=torch.int32, device=device), x.new_empty(1, 9)
    launchers.forward(x, x, x, None, cu_seqlens, True, 1.0, None, None, memory[600:609], lse)
    assert not memory[:600].any() and not memory[609:].any()


def test_no_sequence(device):
    assert_accurate(tigon.attention, reference.attention, **inputs((), 2, 1, 16)(Draw(torch.float32, device)))


@pytest.mark.parametrize("window", [1, 17, 18, 33, 34, 1024, 1025])
def test_wide_heads_under_windows_that_end_at_a_step_or_just_past_it(window, device):
    given = inputs((67,), 1, 1, 136, 8, window=window)(Draw(torch.bfloat16, device))
    with force_limits(**CRAMPED, beats_flash=True):
        assert_accurate(tigon.attention, reference.attention, **given)


def test_wide_heads_are_accurate_where_the_band_would_be_too_large(device):
    given = inputs((45, 7), 2, 1, 136, window=20)(Draw(torch.bfloat16, device))
    with force_limits(**CRAMPED, beats_flash=True, max_band_bytes=0):
        assert_accurate(tigon.attention, reference.attention, **given)


@pytest.mark.parametrize(("tokens", "has_band"), [(8192, True), (16384, False), (131072, False)])
def test_backward_stores_a_band_only_up_to_a_gigabyte(tokens, has_band, monkeypatch):
    """With Gemma 3 12B's heads and window, where the bands take 72 KiB a token."""
    from tigon.ops.attention import launchers

    launched = []
    monkeypatch.setattr(launchers, "_launch", lambda kernel, _, __, arguments, *___: launched.append(arguments))
    q, k = (torch.empty(tokens, heads, 256, dtype=torch.bfloat16, device="meta") for heads in (16, 8))
    lse, cu_seqlens = torch.empty(16, tokens, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    launchers.backward(q, q, k, k, None, cu_seqlens, q, lse, True, 1.0, 1024, None, q, k, k, None)
    largest = max(x.nbytes for x in tree_leaves(launched) if isinstance(x, torch.Tensor))
    assert largest == (tokens * 36 * 1024 if has_band else q.nbytes)


@pytest.mark.parametrize("window", [20, None], ids=["band", "branch"])
def test_wide_heads_give_each_gradient_alone(window, device):
    given = inputs((37,), 2, 1, 136, window=window)(Draw(torch.bfloat16, device))
    with force_limits(**CRAMPED, beats_flash=True):
        together = torch.autograd.grad(tigon.attention(**given).sum(), [given[name] for name in "qkv"])
        for name, expected in zip("qkv", together, strict=True):
            frozen = {other: given[other].detach() for other in "qkv" if other != name}
            (found,) = torch.autograd.grad(tigon.attention(**given | frozen).sum(), given[name])
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("window", [20, 2**40])
@pytest.mark.parametrize(("width", "dtype"), [(16, torch.float32), (136, torch.bfloat16)], ids=["narrow", "wide"])
def test_other_sequences_have_no_say_in_the_bits_even_if_they_hold_nan(window, width, dtype, device):
    given = inputs((37,), 2, 1, width, window=window)(Draw(dtype, device))

    def among_others(q, k, v, cu_seqlens, max_seqlen, window):
        q, k, v = (F.pad(x, (0, 0, 0, 0, 5, 40), value=torch.nan) for x in (q, k, v))
        return tigon.attention(q, k, v, cu_seqlens.new_tensor([0, 5, 5, 42, 82]), 40, window=window)[5:42]

    with force_limits(**CRAMPED, beats_flash=True):
        assert_same_bits(outputs_and_gradients(among_others, given), outputs_and_gradients(tigon.attention, given))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.filterwarnings("ignore:Tigon runs slower")
def test_attend_ignores_autocast_and_the_grad_mode(kernels, device):
    given = inputs((9, 4), 2, 1, 16, sink_mean=0.0)(Draw(torch.float32, device))

    def call(q, k, v, cu_seqlens, max_seqlen, sinks):
        return attend(q, k, v, cu_seqlens, max_seqlen, True, 0.25, 6, None, sinks)

    with force_limits(kernels=kernels):
        expected = outputs_and_gradients(call, given)
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(outputs_and_gradients(call, given), expected)
        with torch.no_grad():
            assert_same_bits(call(**given), expected[0])


@pytest.mark.parametrize("options", [{}, {"window": 7}, {"causal": False, "softcap": 3.0, "sink_mean": 0.0}], ids=str)
def test_the_pytorch_code_of_an_accelerator(options, monkeypatch):
    def blocks(q, v, cu_seqlens, max_seqlen, causal, window, softcap):
        return plain._blocks_without_waiting(q, cu_seqlens, max_seqlen, causal, window)

    monkeypatch.setattr(plain, "_blocks", blocks)
    given = inputs((0, 21, 1, 0, 19, 5), 4, 2, 8, **options)(Draw(torch.float32, CPU))
    with kernels_on_cpu(False), force_limits(**CRAMPED):
        assert_accurate(tigon.attention, reference.attention, **given)


@pytest.mark.parametrize("options", [(None, None), (100, None), (None, 5.0)], ids=str)
def test_the_pytorch_code_holds_no_square_of_scores(options):
    x, lse = torch.ones(1024, 1, 8), torch.empty(1, 1024)
    out, *gradients = (torch.empty_like(x) for _ in range(4))
    cu_seqlens, options = torch.tensor([0, 1024], dtype=torch.int32), (1024, True, 1.0, *options)
    with LargestTensor() as seen:
        plain.forward(x, x, x, None, cu_seqlens, *options, out, lse)
        plain.backward(x, x, x, x, None, cu_seqlens, out, lse, *options, *gradients, None)
    assert seen.largest <= 1024 * 1024 // 8


def test_wide_fp32_heads_run_pytorch_code_where_no_tile_fits(device, monkeypatch):
    monkeypatch.setattr("tigon.ops.attention.op._launchers", None)
    with force_limits(shared_memory=99 * 1024, exact_matmul="tf32x3"):
        assert_accurate(tigon.attention, reference.attention, **inputs((5,), 1, 1, 264)(Draw(torch.float32, device)))


def test_pytorchs_private_flash_operators_take_our_arguments():
    q, k, cu_seqlens = (torch.empty(shape, device="meta") for shape in ((9, 4, 16), (9, 2, 16), (3,)))
    options = 5, True, 0.25, 3
    out, lse = flash.forward(q, k, k, cu_seqlens.int(), *options)
    assert (out.shape, lse.shape) == (q.shape, (4, 9))
    found = flash.backward(out, q, k, k, cu_seqlens.int(), out, lse, *options)
    assert [x.shape for x in found] == [q.shape, k.shape, k.shape]


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="only NVIDIA's flash kernels are used")
class TestOnFlash:
    @pytest.fixture
    def given(self, device):
        with force_limits(beats_flash=False):
            given = inputs((900, 0, 300), 8, 2, 64)(Draw(torch.bfloat16, device))
            assert flash.serves(given["q"], given["v"], None, given["cu_seqlens"], None)
            yield given

    def test_deterministic_mode_repeats_the_bits(self, given):
        torch.use_deterministic_algorithms(True)
        try:
            assert_same_bits(*(outputs_and_gradients(tigon.attention, given) for _ in range(2)))
            found = outputs_and_gradients(tigon.attention, given)
        finally:
            torch.use_deterministic_algorithms(False)
        torch.testing.assert_close(found, outputs_and_gradients(tigon.attention, given), atol=0.02, rtol=0.02)

    @pytest.mark.parametrize(
        "layout", [lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), lambda x: F.pad(x, (1, 2))[..., 1:-2]]
    )
    def test_compiles_with_views(self, given, layout):
        def call(**given):
            return tigon.attention(**given | {name: layout(given[name]) for name in "qkv"})

        torch.compiler.reset()
        assert_accurate(torch.compile(call, fullgraph=True), reference.attention, **given)
