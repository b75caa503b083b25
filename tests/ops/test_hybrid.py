"""What the contract does not ask of the convolution and the recurrences: their definitions, bounds and hard inputs."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import assert_same_bits, outputs_and_gradients, trained
from torch.utils._pytree import tree_leaves

import tigon
from tigon.ops.causal_conv import reference as convolution
from tigon.ops.causal_conv.spec import inputs as convolution_inputs
from tigon.ops.delta_rule import reference
from tigon.ops.delta_rule.spec import inputs, mamba2_inputs
from tigon.ops.spec import Draw
from tigon.runtime import launch
from tigon.runtime.device import force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate

CPU = torch.device("cpu")
GENTLE = (1e-7, 1e-4)
PACKED = {
    "causal_conv1d": lambda lengths: convolution_inputs(1, lengths, 32),
    "gated_delta_rule": lambda lengths: inputs(1, lengths, 2, 16, group=2),
    "mamba2_scan": lambda lengths: mamba2_inputs(1, lengths, 2, 16, group=2),
}


@pytest.fixture(params=[True, False], ids=["kernels", "without_kernels"])
def place(request, device):
    with kernels_on_cpu(request.param):
        yield device if request.param else CPU


def in_float64(given):
    return given | {name: x.detach().double().requires_grad_() for name, x in trained(given).items()}


def errors(op, exact, given):
    pairs = zip(outputs_and_gradients(op, given), outputs_and_gradients(exact, in_float64(given)), strict=True)
    return torch.stack([(x - y).norm() / y.norm() for x, y in pairs])


def mamba2_recurrence(x, dt, A, B, C, D, **options):
    options["initial_state"] = options["initial_state"].mT
    out, final = reference.recurrence(C, B, x, dt * A, dt, scale=1.0, delta=False, **options)
    return out + D[:, None] * x, final.mT


# The definitions.


@pytest.mark.parametrize("width", [1, 3, 4])
def test_the_convolution_is_pytorchs_on_each_sequence(width):
    given = convolution_inputs(1, (5, 0, 2, 7), 6, width)(Draw(torch.float64, CPU))
    rows = [x.mT for x in given["x"].split([5, 2, 7], 1)]
    found = [F.conv1d(F.pad(x, (width - 1, 0)), given["weight"][:, None], given["bias"], groups=6) for x in rows]
    torch.testing.assert_close(convolution.causal_conv1d(**given), F.silu(torch.cat(found, 2)).mT)


@pytest.mark.parametrize("shape", [(2, 70), (1, (0, 130, 1, 0, 64))], ids=["rows", "packed"])
@pytest.mark.parametrize("name", ["gated_delta_rule", "mamba2_scan"])
def test_chunks_give_the_recurrence(name, shape):
    build, exact = (inputs, reference.recurrence) if name == "gated_delta_rule" else (mamba2_inputs, mamba2_recurrence)
    given = in_float64(build(*shape, 4, 6, 5, group=2, state=True, rates=(0.0, 2.0))(Draw(torch.float32, CPU)))
    for owner in (reference, tigon):
        assert errors(getattr(owner, name), exact, given).max() < 1e-12


def test_the_recurrence_is_that_of_transformers():
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    given = inputs(2, 9, 2, 8, 6, state=True)(Draw(torch.float32, CPU))
    tensors, state = [given[name] for name in ("q", "k", "v", "g", "beta")], given["initial_state"]
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    torch.testing.assert_close(
        reference.recurrence(**given), qwen.torch_recurrent_gated_delta_rule(*tensors, **options)
    )


# Hard inputs, against the recurrence itself.

HARD = {
    "steep": {"gates": (5.0, 40.0)},
    "gentle": {"gates": GENTLE},
    "nearly-parallel": {"gates": GENTLE, "rates": (0.0, 2.0), "key_spread": 0.1},
}


@pytest.mark.parametrize("options", HARD.values(), ids=HARD)
def test_bf16_stays_near_the_recurrence(options, device):
    given = inputs(1, 200, 1, 64, state=True, **options)(Draw(torch.bfloat16, device))
    assert errors(tigon.gated_delta_rule, reference.recurrence, given).max() < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("beta", [0.9, 1.9, 1.99, 2.0])
def test_a_run_of_equal_keys_forgets_at_the_right_rate(beta, device):
    """With no values, each token multiplies the state's part along the key by 1 - beta."""
    tokens, given = 256, inputs(1, 256, 1, 64, key_spread=0.0)(Draw(torch.bfloat16, device))
    key, g = F.normalize(given["k"][0, 0, 0].detach().float(), dim=0), torch.zeros_like(given["g"])
    state = key[:, None].expand(1, 1, 64, 64)
    _, final = tigon.gated_delta_rule(**given | {"v": 0 * given["v"], "g": g, "beta": g + beta}, initial_state=state)
    # Each token's update is up to 2, and is rounded once.
    allowed = 2 * tokens**0.5 * torch.finfo(torch.bfloat16).eps / 2
    assert (key @ final[0, 0] - (1 - beta) ** tokens).abs().max() < allowed


def test_a_decay_of_zero_starts_afresh(place):
    given = inputs(1, 90, 1, 16)(Draw(torch.float32, place))
    given["g"].detach()[:, [7, 70]] = -torch.inf
    assert errors(tigon.gated_delta_rule, reference.recurrence, given).max() < 1e-5


def test_zero_keys_and_queries_as_at_padding(place):
    given = inputs(1, 20, 1, 16)(Draw(torch.bfloat16, place))
    for name in "qkv":
        given[name].detach()[:, :6] = 0
    assert_accurate(tigon.gated_delta_rule, reference.gated_delta_rule, **given)


@pytest.mark.parametrize(
    ("build", "name", "hopper", "width", "value_width"),
    [
        (inputs, "gated_delta_rule", False, 64, 96),
        (inputs, "gated_delta_rule", True, 256, 32),
        (mamba2_inputs, "mamba2_scan", False, 128, 32),
    ],
)
def test_value_heads_that_end_a_whole_block_before_their_padding(build, name, hopper, width, value_width, device):
    """The scans take 32 channels at a time and the gradient kernels 64, so a scan's last block is all padding."""
    given = build(1, 9, 2, width, value_width, state=True)(Draw(torch.bfloat16, device))
    with force_limits(**{"matches_cublas": hopper} if device.type == "cpu" else {}):  # a GPU keeps its own tiles
        assert_accurate(getattr(tigon, name), getattr(reference, name), **given)


@pytest.mark.gpu
@pytest.mark.parametrize("options", HARD.values(), ids=HARD)
def test_32768_tokens(options, device):
    given = inputs(1, 32768, 16, 128, **options)(Draw(torch.bfloat16, device))
    found = errors(tigon.gated_delta_rule, reference.gated_delta_rule, given)
    assert found.max() < 4 * torch.finfo(torch.bfloat16).eps


# States and bounds.


def test_the_last_state_carries_a_sequence_on(place):
    def in_two_calls(initial_state, normalize_qk, **given):
        outputs = []
        for part in (slice(0, 21), slice(21, None)):
            pieces = {name: x[:, part] for name, x in given.items()}
            out, initial_state = tigon.gated_delta_rule(
                **pieces, normalize_qk=normalize_qk, initial_state=initial_state
            )
            outputs.append(out)
        return torch.cat(outputs, 1), initial_state

    assert (
        errors(in_two_calls, reference.recurrence, inputs(2, 40, 1, 16, state=True)(Draw(torch.float32, place))).max()
        < 1e-5
    )


def test_only_the_last_state_is_used(place):
    given = inputs(1, 9, 1, 16, state=True)(Draw(torch.float32, place))
    given["q"] = given["q"].detach()
    assert_accurate(lambda **x: tigon.gated_delta_rule(**x)[1], lambda **x: reference.recurrence(**x)[1], **given)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (1, ()), (1, (0, 0))], ids=str)
def test_no_tokens(shape, place):
    given = inputs(*shape, 1, 16, state=True)(Draw(torch.bfloat16, place))
    out, final = tigon.gated_delta_rule(**given)
    assert out.shape == given["v"].shape and torch.equal(final, given["initial_state"])
    assert torch.equal(torch.autograd.grad(final, given["initial_state"], final)[0], final)
    given = convolution_inputs(*shape, 8)(Draw(torch.bfloat16, place))
    assert not any(x.any() for x in outputs_and_gradients(tigon.causal_conv1d, given))


@pytest.mark.parametrize("name", PACKED)
def test_a_nan_stays_in_its_sequence(name, place):
    given = PACKED[name]((67, 6, 9))(Draw(torch.bfloat16, place))
    by_token = [key for key, x in trained(given).items() if x.shape[:2] == (1, 82)]

    def beside(poison):
        leaves = {key: given[key].detach().clone() for key in by_token}
        for x in leaves.values():
            x[:, 67:73] *= poison
            x.requires_grad_()
        out, *final = results = tree_leaves(getattr(tigon, name)(**given | leaves))
        found = torch.autograd.grad(results, list(leaves.values()), results)
        assert out[:, 67:73].isnan().all() == (poison != 1)
        return [torch.cat((x[:, :67], x[:, 73:]), 1) for x in (out, *found)] + [x[::2] for x in final]

    assert_same_bits(beside(torch.nan), beside(1))


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("bounds", [(1, 12), (0, 11), (0, 9, 5, 12)], ids=str)
def test_wrong_bounds_raise_on_the_cpu(name, bounds):
    given = PACKED[name]((12,))(Draw(torch.float32, CPU))
    with pytest.raises(ValueError, match=r"^cu_seqlens is .* end at the 12 tokens"):
        getattr(tigon, name)(**given | {"cu_seqlens": torch.tensor(bounds)})


@pytest.mark.parametrize("name", PACKED)
def test_pytorch_code_compiles_once_for_any_lengths(name, pytorch_path):
    torch.compiler.reset()
    op = getattr(tigon, name)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", (5, 2, 4, 8, 3, 7)), ("fail_on_recompile", (130, 9, 1))):
        given = PACKED[name](lengths)(Draw(torch.float32, CPU))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outputs_and_gradients(compiled, given), outputs_and_gradients(op, given))


def test_slices_of_a_packed_projection_are_not_copied(device, monkeypatch):
    """As in Nemotron-H, whose rows here are a multiple of only 8."""
    draw, seen, subscript = Draw(torch.bfloat16, device), [], launch._Kernel.__getitem__

    def watched(kernel, grid, *args, **options):
        named = dict(zip(kernel.arg_names, args, strict=True))
        seen.extend(named[key].untyped_storage().data_ptr() for key in ("x", "q", "k", "v") if key in named)
        subscript(kernel, grid)(*args, **options)

    monkeypatch.setattr(launch._Kernel, "__getitem__", lambda kernel, grid: partial(watched, kernel, grid))
    projected, weight, A = draw.normal(2, 9, 32 + 64 + 8), draw.normal(64, 4), -draw.uniform(2)
    mixed = tigon.causal_conv1d(projected[..., 32:96], weight, activation="silu")
    x, B, C = (part.unflatten(2, (-1, 16)) for part in mixed.split([32, 16, 16], 2))
    tigon.mamba2_scan(x, projected[..., 96:98].abs(), A, B, C)[0].float().square().sum().backward()
    storages = [y.untyped_storage().data_ptr() for y in (projected, mixed, projected)]
    assert [address for address, _ in itertools.groupby(seen)] == storages
