"""What the embedding promises beyond the contract."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from calls import assert_same_bits

from tigon.ops.embedding.op import embedding, tied_embedding
from tigon.ops.spec import Draw
from tigon.runtime.device import CRAMPED, force_limits
from tigon.testing import assert_accurate


@pytest.fixture
def draw(device):
    return Draw(torch.bfloat16, device)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    ("lengths", "padding"),
    [((4, 4, 8), None), ((3, 2, 3), None), ((1, 22, 1, 5), None), ((4, 13), None), ((7, 1, 0, 9), 0), ((2, 5, 4), 1)],
)
def test_runs_at_every_place_in_a_chunk_are_rounded_once(draw, lengths, padding, add):
    """Sums of these integers are exact in fp32, and not in bf16. A cramped chunk has 4 tokens."""
    ids = torch.repeat_interleave(torch.tensor(lengths, device=draw.device))
    ids = ids[draw.uniform(len(ids)).argsort()]
    weight = draw.normal(6, 8)
    d_y, d_head = (draw.integers(rows, 8, below=256).bfloat16() for rows in (len(ids), 6))
    exact = (d_head.double() * add).index_add(
        0, ids, d_y.double() * (ids != (-1 if padding is None else padding))[:, None]
    )
    with force_limits(**CRAMPED):
        outputs = tied_embedding(ids, weight, padding)
        (found,) = torch.autograd.grad(outputs[: 1 + add], weight, (d_y, d_head)[: 1 + add])
    assert_same_bits(found, exact.bfloat16())


def test_a_row_that_is_not_finite_stays_alone(draw):
    ids, weight = torch.tensor([2, 0, 1, 2], device=draw.device), draw.normal(4, 8)
    d_y = draw.normal(4, 8, grad=False)
    d_y[2] = torch.nan
    (found,) = torch.autograd.grad(embedding(ids, weight), weight, d_y)
    assert found.isfinite().all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("wrong", [5, -1, 2**40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the second takes PyTorch code
def test_id_out_of_range_raises_on_the_cpu(wrong, dtype):
    with pytest.raises(IndexError, match="out of"):
        embedding(torch.tensor([0, wrong]), torch.ones(5, 4, dtype=dtype))


@pytest.mark.gpu
def test_id_out_of_range_asserts_on_the_device():
    program = """
import torch
from tigon.ops.embedding.op import embedding
print(embedding(torch.tensor([0, 2**40], device="cuda"), torch.ones(5, 4, device="cuda")).sum().item())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert run.returncode and "id is out of bounds" in run.stderr and "device-side assert" in run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rows"), [(8, 2**19 + 64), (2**19 + 64, 8)], ids=["table", "tokens"])
def test_offsets_past_2_to_the_31(draw, tokens, rows):
    ids = torch.full((tokens,), rows - 2, device=draw.device)
    ids[-1] = rows - 1
    weight = torch.zeros(rows, 4096, dtype=torch.bfloat16, device=draw.device)
    weight[-1] = last = draw.normal(4096, grad=False)
    y = embedding(ids, weight.requires_grad_())
    (d_weight,) = torch.autograd.grad(y, weight, y.detach())
    assert_same_bits((y[-1], d_weight[-1]), (last, last))
    assert not d_weight[:-1].any()


def tied_model(lookup, use):
    def run(ids, weight, hidden):
        rows, again = lookup(ids, weight)
        more, again = lookup(ids.flip(0), again) if use == "twice" else (rows, again)
        uses = {"rows": rows, "weight": hidden @ again.T, "slice": rows @ again[:4].T, "transposed": again.T * 2}
        return uses.get(use, (rows * more) @ again.T), (rows if use == "transposed" else hidden * 2)

    return run


@pytest.mark.parametrize("use", ["both", "rows", "weight", "twice", "slice", "transposed"])
def test_tied_gradient(device, use):
    draw = Draw(torch.float32, device)
    found = tied_model(lambda ids, weight: tied_embedding(ids, weight, 2), use)
    expected = tied_model(lambda ids, weight: (F.embedding(ids, weight, 2), weight), use)
    assert_accurate(found, expected, draw.integers(9, below=6), draw.normal(6, 16), draw.normal(3, 16))


def test_tied_gradient_is_the_heads_own_tensor_at_each_backward(draw):
    weight, addresses = draw.normal(6, 16), []
    rows, again = tied_embedding(draw.integers(9, below=6), weight)
    assert again.data_ptr() == weight.data_ptr()
    again.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    loss = rows.sum() + again.square().sum()
    loss.backward(retain_graph=True)
    assert weight.grad.data_ptr() == addresses[0]
    first, weight.grad = weight.grad, None
    kept = first.clone()
    loss.backward()
    assert_same_bits((weight.grad, first), (kept, kept))
