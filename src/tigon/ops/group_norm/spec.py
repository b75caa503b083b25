"""Group norm's cases, workloads and peers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.group_norm import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, passes
from tigon.runtime.device import CRAMPED


def _inputs(
    *shape: int, groups: int, scale: float = 1.0, mean: float = 0.2, dtype: torch.dtype | None = None, **options: Any
) -> Callable[[Draw], Arguments]:
    """Each channel has a mean of its own. `dtype` is that of the parameters."""

    def build(draw: Draw) -> Arguments:
        means = draw.normal(shape[1], *[1] * (len(shape) - 2), scale=scale, grad=False)
        return {
            "x": draw.normal(*shape, scale=scale, mean=mean * scale, grad=False).add_(means).requires_grad_(),
            "num_groups": groups,
            "weight": draw.normal(shape[1], scale=0.3, mean=1.0, dtype=dtype),
            "bias": draw.normal(shape[1], scale=0.3, dtype=dtype),
            **options,
        }

    return build


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_group_norm

    return lambda x, num_groups, weight, bias: liger_group_norm(x, weight, bias, x.shape[1], num_groups, 1e-5)


def _native(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, num_groups, weight, bias)


def _workload(*shape: int, groups: int) -> Workload:
    label = f"{' x '.join(['{}'] * len(shape))}, {{}} groups"
    return Workload(
        label, lambda *n: _inputs(*n[:-1], groups=n[-1]), (*shape, groups), passes(2, 3, "x"), unit="examples"
    )


SPECS = (
    Spec(
        op.group_norm,
        reference.group_norm,
        cases=(
            Case("odd-sizes", _inputs(3, 15, 5, 7, groups=3), quick=True),
            Case("no-positions", _inputs(9, 96, groups=4)),
            Case("a-group-a-channel", _inputs(2, 5, 50, groups=5, weight=None, bias=None)),
            Case("small-values", _inputs(2, 8, 32, groups=2, scale=3e-3)),
            Case("fp32-weight", _inputs(2, 8, 32, groups=2, dtype=torch.float32), dtypes=HALVES, autocast=True),
            Case("loss-scale", _inputs(2, 8, 32, groups=2), dtypes=(torch.float16,), loss_scale=256.0),
            Case("a-few-tiles", _inputs(2, 6, 21, groups=2, mean=30.0), quick=True, limits=CRAMPED),
            Case("many-channels", _inputs(2, 19, 3, groups=1), limits=CRAMPED),
            Case("one-position", _inputs(2, 70, 1, groups=1), limits=CRAMPED),
            Case("shared-groups", _inputs(1, 6, 170, groups=2, mean=30.0), quick=True, limits=CRAMPED),
            Case("model-sized", _inputs(4, 320, 64, 64, groups=32), large=True),
            Case("model-sized-small-groups", _inputs(16, 512, 14, 14, groups=32), large=True),
            Case("image-sized", _inputs(1, 128, 256, 250, groups=32, mean=30.0), large=True),
        ),
        sample=lambda draw, tokens: _inputs(tokens, 12, 16, groups=3)(draw),
        bad_arguments=(
            ("x", lambda given: given["x"][0, 0]),
            ("num_groups", lambda _: 5),
            ("num_groups", lambda _: 0),
            ("weight", lambda given: given["weight"][1:]),
            ("bias", lambda given: given["bias"][None]),
            ("eps", lambda _: -1.0),
        ),
        workloads=(
            _workload(128, 2048, 512, groups=512),
            _workload(64, 320, 64, 64, groups=32),
            _workload(4, 128, 512, 512, groups=32),
        ),
        peers={"native": lambda: _native, "compile, native": lambda: torch.compile(_native), "Liger": _liger},
    ),
)
