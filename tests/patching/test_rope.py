"""Rotary functions are recognised by what they compute, in each of their forms, and near misses are left alone."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import EagerAndRecordGraphs
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tigon
from tigon.ops.rope import reference
from tigon.patching.variants import current, state_of
from tigon.runtime.dispatch import kernels_on_cpu

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("ignore:tigon.patch fused nothing")]

HEADS_FIRST, TOKENS_FIRST, PACKED = (
    ((2, 4, 7, 16), (2, 2, 7, 16)),
    ((2, 7, 4, 16), (2, 7, 2, 16)),
    ((7, 4, 16), (7, 2, 16)),
)


def randn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True) for shape in shapes]


def with_tables(heads, table):
    return randn(*heads, table, table)


def with_phases(heads, table):
    return [*randn(*heads), *randn(table, dtype=torch.complex64)]


def results(module, args):
    found = module(*args)
    found = [y for y in (found if isinstance(found, (tuple, list)) else [found]) if y is not None]
    upstream = randn(*(y.shape for y in found), dtype=found[0].dtype)
    upstream = [x.to(found[0].device) for x in upstream]
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return found, torch.autograd.grad(found, inputs, upstream)


def assert_same_call(patched, plain, *args, fused=True):
    rotate, calls = reference.rotate, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "rotate", lambda *given: calls.append(None) or rotate(*given))
        actual = results(patched, args)
    torch.testing.assert_close(actual, results(plain, args))
    assert bool(calls) == fused


def patched_and_plain(module):
    plain = copy.deepcopy(module)
    assert tigon.patch(module, loss=False).fused["rope"] == [""]
    return module, plain


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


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


class Positional(nn.Module):
    def forward(self, *args):
        return apply_rotary(*args)


class TokensFirst(nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rotary(q, k, cos, sin, unsqueeze_dim=2)


class OneAtATime(nn.Module):
    def forward(self, x, cos, sin):
        return apply_rotary(x, sin=sin, cos=cos, unsqueeze_dim=2) if x.shape[1] == 7 else apply_rotary(x, cos, sin)


class NoKeys(nn.Module):
    def forward(self, q, cos, sin):
        return apply_rotary(q, None, cos, sin)


def of_transformers(name):
    family, _, function = name.partition(":")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(module, function or "apply_rotary_pos_emb")


def by_sections(q, k, cos, sin, sections):
    picks = [axis for axis, count in enumerate(sections) for _ in range(count)] * 2
    cos, sin = (torch.stack([x[axis, ..., column] for column, axis in enumerate(picks)], -1) for x in (cos, sin))
    return apply_halves(q, k, cos, sin)


def trailing(x, cos, sin):
    resting = x.shape[-1] - cos.shape[-1]
    return torch.cat((x[..., :resting], turn_halves(x[..., resting:], cos, sin)), -1)


def maybe_keys(q, k, cos, sin):
    return turn_halves(q, cos, sin), None if k is None else turn_halves(k, cos, sin)


apply_halves = apply_rotary

FORMS = {
    "half-split": ("llama", Positional, with_tables(HEADS_FIRST, (1, 7, 16))),
    "partial": ("gpt_neox", Positional, with_tables(HEADS_FIRST, (1, 7, 12))),
    "tokens first": ("llama", TokensFirst, with_tables(TOKENS_FIRST, (2, 7, 16))),
    "interleaved": ("cohere", Positional, with_tables(HEADS_FIRST, (2, 7, 16))),
    "half of each table, partial": ("glm", Positional, with_tables(HEADS_FIRST, (2, 7, 8))),
    "to halves": ("deepseek_v3:apply_rotary_pos_emb_interleave", Positional, with_tables(HEADS_FIRST, (1, 7, 16))),
    "half-width tables": ("gpt_oss", Positional, with_tables(HEADS_FIRST, (2, 7, 8))),
    "backwards": ("nanochat", Positional, with_tables(HEADS_FIRST, (2, 7, 16))),
    "sin first": ("gptj", Positional, with_tables(TOKENS_FIRST[:1], (2, 7, 8))),
    "one at a time": ("gemma3n", OneAtATime, with_tables(TOKENS_FIRST[:1], (2, 7, 16))),
    "complex": ("llama4:apply_rotary_emb", Positional, with_phases(TOKENS_FIRST, (2, 7, 8))),
    "complex, heads first": ("deepseek_v2:apply_rotary_emb", Positional, with_phases(HEADS_FIRST, (1, 7, 8))),
    "complex, vision": ("llama4:vision_apply_rotary_emb", Positional, with_phases(TOKENS_FIRST, (7, 1, 8))),
    "packed": ("qwen2_vl:apply_rotary_pos_emb_vision", Positional, with_tables(PACKED, (7, 16))),
    "vision": ("qwen2_vl:apply_rotary_pos_emb_vision", Positional, with_tables(TOKENS_FIRST, (7, 16))),
    "sections": (by_sections, Positional, [*with_tables(HEADS_FIRST, (3, 2, 7, 16)), [4, 3, 1]]),
    "trailing": (trailing, Positional, with_tables(HEADS_FIRST[:1], (2, 7, 4))),
    "no keys": (maybe_keys, NoKeys, with_tables(HEADS_FIRST[:1], (2, 7, 16))),
}


@pytest.fixture
def form(request, monkeypatch):
    function, module, args = FORMS[request.param]
    monkeypatch.setitem(globals(), "apply_rotary", of_transformers(function) if isinstance(function, str) else function)
    return *patched_and_plain(module()), args


@pytest.mark.parametrize("form", FORMS, indirect=True)
def test_each_form_is_fused_and_pickles(form):
    patched, plain, args = form
    assert_same_call(pickle.loads(pickle.dumps(patched)), plain, *args)


@pytest.mark.parametrize("form", ["to halves", "one at a time", "complex, vision", "packed", "sections"], indirect=True)
def test_forms_compile_whole_and_reach_the_kernel(form, device):
    patched, plain, args = form
    args = [x.detach().to(device).requires_grad_() if isinstance(x, torch.Tensor) else x for x in args]
    torch.compiler.reset()
    backend = EagerAndRecordGraphs()
    with kernels_on_cpu(device.type == "cpu"):
        actual = results(torch.compile(patched, fullgraph=True, dynamic=True, backend=backend), args)
    torch.testing.assert_close(actual, results(plain, args))
    assert torch.ops.tigon.rope.default in [node.target for node in backend.graphs[0].graph.nodes]


@pytest.mark.parametrize(
    ("form", "plain"),
    [("half-split", True), ("tokens first", False), ("interleaved", False), ("backwards", False), ("no keys", False)],
    indirect=["form"],
)
def test_the_fusion_tells_the_half_split_form(form, plain):
    ((_, replacement),) = current(form[0], state_of(form[0], "rope")).found.replaced.values()
    assert any(rotation.is_half_split() for _, rotation in replacement.rotations) == plain


def test_rotary_is_fused_under_its_decorators_and_only_for_calls_that_fit():
    patched, plain = patched_and_plain(Attention())
    q, k, cos, sin = with_tables(HEADS_FIRST, (1, 7, 16))
    assert_same_call(patched, plain, q, k, cos, sin)
    assert_same_call(patched, plain, q, k, cos[:, :1], sin[:, :1], fused=False)  # broadcast over tokens
    assert_same_call(patched, plain, q, k[:1], cos, sin, fused=False)
    assert_same_call(patched, plain, q.as_subclass(type("Wrapped", (torch.Tensor,), {})), k, cos, sin, fused=False)


@pytest.mark.parametrize(
    ("form", "dtype"), [("partial", torch.float32), ("interleaved", torch.bfloat16)], indirect=["form"]
)
def test_wider_tables_give_the_dtype_that_the_function_would(form, dtype):
    patched, plain, (q, k, cos, sin) = form
    actual, expected = (module(q.bfloat16(), k.bfloat16(), cos, sin) for module in (patched, plain))
    torch.testing.assert_close(actual, expected)
    assert {y.dtype for y in actual} == {dtype}


@pytest.mark.parametrize(("form", "fused"), [("partial", True), ("interleaved", False)], indirect=["form"])
def test_keys_in_another_dtype_are_fused_unless_the_function_casts_them(form, fused):
    patched, plain, (q, k, cos, sin) = form
    assert_same_call(patched, plain, q.double(), k, cos.detach(), sin.detach(), fused=fused)


@pytest.mark.parametrize("form", ["complex, vision"], indirect=True)
def test_phases_that_a_cast_made_real_take_the_original(form):
    patched, plain, (q, k, phases) = form
    assert_same_call(patched, plain, q, k, phases.real.contiguous(), fused=False)


def test_a_static_method_is_fused():
    from transformers.models.roformer.modeling_roformer import RoFormerSelfAttention

    class Static(nn.Module):
        rotary = staticmethod(RoFormerSelfAttention.apply_rotary_position_embeddings)

        def forward(self, table, q, k, v=None):
            return self.rotary(table, q, k) if v is None else self.rotary(table, q, k, v)

    patched, plain = patched_and_plain(Static())
    table, q, k, v = randn((1, 1, 7, 16), *HEADS_FIRST, HEADS_FIRST[1])
    assert_same_call(patched, plain, table, q, k)
    assert_same_call(patched, plain, table, q, k, v)


def test_a_function_inside_a_method_is_fused():
    class Indirect(nn.Module):
        def forward(self, q, k, *tables):
            return self.scaled_rotary(q, k, tables)

        def scaled_rotary(self, q, k, tables):
            return apply_rotary(q * self.scale, k, *tables)

    module = Indirect()
    module.scale = 3
    assert_same_call(*patched_and_plain(module), *with_tables(HEADS_FIRST, (2, 7, 16)))


def test_a_function_inside_another_is_fused(monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary", of_transformers("gemma4:apply_multidimensional_rope"))
    args = *with_tables(TOKENS_FIRST[:1], (2, 7, 16)), torch.zeros(2, 7, 2)
    assert_same_call(*patched_and_plain(Positional()), *args)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, cos, sin: (turn_halves(q, cos, sin), k),
        lambda q, k, cos, sin: (turn_halves(q, cos, sin), turn_halves(k, cos, -sin)),
        lambda q, k, cos, sin: apply_halves(q, k.detach(), cos, sin),
        lambda q, k, cos, sin: apply_halves(q, k, cos.detach(), sin),
        lambda q, k, cos, sin: apply_halves(q, k, 1.001 * cos, sin),
        lambda q, k, cos, sin: apply_halves(q.clamp(max=1e4), k, cos, sin),
        lambda q, k, cos, sin: apply_halves(q.float(), k.float(), cos, sin),
        lambda q, k, cos, sin: apply_halves(q.to(cos.dtype), k.to(cos.dtype), cos, sin),
    ],
    ids=["queries only", "keys backwards", "detach", "detached table", "scale", "clamp", "fp32", "the tables' dtype"],
)
def test_near_rotations_are_left_alone(function, monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary", function)
    module = Attention()
    assert "not a rotation" in tigon.patch(module, loss=False).skipped[""]
    assert type(module) is Attention


def test_an_option_that_makes_it_no_rotation_is_not_reported_as_fused(monkeypatch):
    class Scaling(nn.Module):
        def forward(self, q, k, cos, sin):
            return apply_rotary(q, k, cos, sin, scale=0.5)

    monkeypatch.setitem(globals(), "apply_rotary", lambda q, k, cos, sin, scale=1: apply_halves(q * scale, k, cos, sin))
    assert tigon.patch(nn.Sequential(Attention(), Scaling()), loss=False).fused["rope"] == ["0"]


def swapped_in_memory(x):
    return x.detach().transpose(-2, -3).contiguous().transpose(-2, -3)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("form", FORMS, indirect=True)
def test_results_lie_in_memory_as_the_functions_own_do(form, kernels, device):
    patched, plain, args = form
    args = [x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in args]
    is_head = [isinstance(x, torch.Tensor) and x.shape in (*HEADS_FIRST, *TOKENS_FIRST, *PACKED) for x in args]
    for given in (args, [swapped_in_memory(x) if head else x for x, head in zip(args, is_head, strict=True)]):
        with kernels_on_cpu(kernels and device.type == "cpu"):
            torch.testing.assert_close(patched(*given), plain(*given), check_stride=True)


def test_only_standard_attention_that_takes_no_later_view_gets_the_order_that_saves_a_copy(monkeypatch, device):
    class Standard(nn.Module):
        def forward(self, q, k, cos, sin):
            q = q.view(q.shape)
            return apply_rotary(q, k, cos, sin)[0] if ALL_ATTENTION_FUNCTIONS else q

    class Viewing(nn.Module):
        def forward(self, q, k, cos, sin):
            q, k = apply_rotary(q, k, cos, sin) if ALL_ATTENTION_FUNCTIONS else (q, k)
            return q.view(8, 7, 16)

    monkeypatch.setitem(globals(), "apply_rotary", of_transformers("glm"))
    args = [x.to(device) for x in (*map(swapped_in_memory, randn(*HEADS_FIRST)), *randn((2, 7, 8), (2, 7, 8)))]
    with kernels_on_cpu(device.type == "cpu"):
        torch.testing.assert_close(*(module(*args) for module in patched_and_plain(Viewing())))
        assert patched_and_plain(Standard())[0](*args).transpose(1, 2).is_contiguous()
