"""The linear losses on DTensors. A head that is sharded by class stays sharded, and any other is all-gathered."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tigon.ops.cross_entropy.dtensor import Split, over_tokens
from tigon.runtime import dtensors


def linear_loss(
    on_shards: Callable[..., Any],
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Any:
    """Calls `on_shards(hidden, linear_weight, target, bias, weight, reduction, shard)` with this rank's parts."""
    mesh = dtensors.common_mesh(hidden, linear_weight, target, bias, weight)
    by_class = dtensors.shards_of(linear_weight, mesh, range(1))
    split = Split.of(mesh, hidden, by_class, linear_weight.shape[0])
    own_hidden, own_weight, own_bias = own_head(split, by_class, hidden, linear_weight, bias)

    def local_loss(target: Tensor, weight: Tensor | None, reduction: str) -> Any:
        return on_shards(own_hidden, own_weight, target, own_bias, weight, reduction, split.shard)

    return over_tokens(local_loss, split, hidden, target, weight, ignore_index, reduction)


def own_head(
    split: Split, by_class: dtensors.Layout, hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns this rank's hidden states, weight and bias. The engine all-reduces `d_hidden` over the class shards."""
    own_weight, own_bias = [dtensors.local(x, split.mesh, by_class, split.tokens) for x in (weight, bias)]
    return dtensors.local(hidden, split.mesh, split.tokens), own_weight, own_bias
