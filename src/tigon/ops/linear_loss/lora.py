"""LoRA on the head, as one wider matmul:

hidden @ weight.T + lora_hidden @ lora_weight.T = [lora_hidden | hidden] @ [lora_weight | weight].T
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.linear_loss.problem import ALIGNMENT
from tigon.runtime.checks import check_floats, check_shape
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import refuse_dtensors


def with_lora(
    hidden: Tensor, weight: Tensor, lora_hidden: Tensor | None, lora_weight: Tensor | None, copy: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a `Problem`'s `hidden`, `weight` and `frozen`.

    The adapter's columns come first, padded with zeros to `ALIGNMENT`. A frozen head is returned as `frozen`, with no
    copy. A trained one, or any with `copy`, is concatenated into `weight`.
    """
    if lora_hidden is None and lora_weight is None:
        return hidden, weight, None
    if lora_hidden is None or lora_weight is None:
        missing, given = ("hidden", "weight") if lora_hidden is None else ("weight", "hidden")
        raise ValueError(f"lora_{missing} is None; expected a tensor, since lora_{given} is given")
    check_floats("lora_hidden", lora_hidden, hidden, min_axes=1)
    check_floats("lora_weight", lora_weight, hidden)
    refuse_dtensors(hidden=hidden, linear_weight=weight, lora_hidden=lora_hidden, lora_weight=lora_weight)
    dtype, rank = matmul_dtype(hidden), lora_hidden.shape[-1]
    check_shape("lora_hidden", lora_hidden, (*hidden.shape[:-1], rank), "a row for each of hidden's")
    check_shape("lora_weight", lora_weight, (weight.shape[0], rank), "to match linear_weight and lora_hidden")

    padding = (0, -rank % ALIGNMENT if rank else ALIGNMENT)
    low, up = F.pad(lora_hidden.to(dtype), padding), F.pad(lora_weight, padding).contiguous()
    hidden = torch.cat([low, hidden.to(dtype)], -1)
    if copy or (weight.requires_grad and torch.is_grad_enabled()):
        return hidden, torch.cat([up.to(dtype), weight.to(dtype)], -1), None
    return hidden, up, weight.detach().to(dtype)
