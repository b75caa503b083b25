"""The cases, workloads and peers of the int8 x int2 matmul."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.int2 import op, reference
from tigon.ops.int2.packing import unpack_int2
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED


def int2_inputs(*shape: int, transposed: bool = False) -> Callable[[Draw], Arguments]:
    """`shape` is that of `x`, and then N. Every byte is a valid operand."""
    *rows, k_size, width = shape

    def build(draw: Draw) -> Arguments:
        random_bytes = partial(torch.randint, 256, dtype=torch.uint8, device=draw.device, generator=draw.generator)
        x, packed = random_bytes((*rows, k_size)).view(torch.int8), random_bytes(((k_size + 3) // 4, width))
        return {"x": x, "packed": packed.T.contiguous().T if transposed else packed}

    return build


def _int8_matmul(given: Arguments) -> Callable[[], object]:
    """cuBLAS, on a weight that is already unpacked, and laid out as it is fastest."""
    weight = unpack_int2(given["packed"]).T.contiguous().T
    return lambda: torch._int_mm(given["x"], weight)


def _native() -> Callable[..., Any]:
    """A compiled unpacking, and then cuBLAS's integer matmul."""
    compiled = torch.compile(lambda x, packed: torch._int_mm(x, unpack_int2(packed).T.contiguous().T))

    def matmul(x: Tensor, packed: Tensor) -> Tensor:
        if x.is_cuda and len(x) <= 16:
            raise NotImplementedError("torch._int_mm takes more than 16 rows")
        return compiled(x, packed)

    return matmul


def _liger() -> Callable[..., Any]:
    matmul = importlib.import_module("liger_kernel.ops.experimental.mm_int8int2").matmul
    return lambda x, packed: matmul(x, packed)


_case = partial(Case, dtypes=(torch.bfloat16,))  # it has no floats, so one dtype stands for all
_workload = partial(Workload, "{} x {} x {}", int2_inputs, unit="rows")

SPECS = (
    Spec(
        op.int2_matmul,
        reference.int2_matmul,
        cases=(
            _case("odd-sizes", int2_inputs(3, 5, 531, 37), quick=True),
            _case("many-tiles", int2_inputs(70, 320, 48), quick=True, limits=CRAMPED),
            _case("transposed", int2_inputs(20, 320, 40, transposed=True)),
            _case("one-row", int2_inputs(64, 80)),
            _case("empty-k", int2_inputs(3, 0, 20)),
            _case("model-sized", int2_inputs(2001, 2560, 6912), large=True),
            _case("model-sized-transposed", int2_inputs(300, 6912, 2563, transposed=True), large=True),
        ),
        # The tile follows the count of rows, so the sample keeps to those of one tile.
        sample=lambda draw, tokens: int2_inputs(min(tokens, 2 + tokens % 15), 192, 48)(draw),
        bad_arguments=(
            ("x", lambda given: given["x"][0, 0]),
            ("x", lambda given: given["x"].int()),
            ("x", lambda given: given["x"].float()),
            ("x", lambda given: given["x"][:, :1].expand(-1, 2**23 + 4)),
            ("packed", lambda given: given["packed"][1:]),
            ("packed", lambda given: given["packed"][0]),
            ("packed", lambda given: unpack_int2(given["packed"])),
        ),
        workloads=(
            _workload((4096, 4096, 4096), matmuls=_int8_matmul),
            _workload((4096, 2560, 6912), matmuls=_int8_matmul),
            _workload((256, 4096, 4096), matmuls=_int8_matmul),
            _workload((1, 4096, 14336), lambda given: given["packed"].nbytes, rotated="packed"),
        ),
        peers={"Liger": _liger, "native": _native},
        differentiable=False,
    ),
)
