"""The statistics of a linear head on DTensors. A head that is sharded by class stays sharded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tigon.ops.cross_entropy.dtensor import Split, never_empty
from tigon.ops.linear_loss.dtensor import own_head
from tigon.ops.token_stats.reference import TokenStats
from tigon.runtime import dtensors


def linear_token_stats(
    on_shards: Callable[..., TokenStats],
    hidden: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_ids: Tensor | None,
    support: Tensor | None,
) -> TokenStats:
    """Calls `on_shards` with this rank's parts of these tensors, and its `ClassShard`."""
    mesh = dtensors.common_mesh(hidden, linear_weight, bias, target, token_ids, support)
    by_class = never_empty(mesh, dtensors.shards_of(linear_weight, mesh, range(1)), linear_weight.shape[0])
    split = Split.of(mesh, hidden, by_class, linear_weight.shape[0])
    lists = [dtensors.local(ids, mesh, split.tokens) for ids in (token_ids, support)]
    found = on_shards(
        *own_head(split, by_class, hidden, linear_weight, bias), split.own_target(target), *lists, split.shard
    )
    results: list[Any] = [None if values is None else split.result(values, hidden) for values in found]
    return TokenStats(*results)
