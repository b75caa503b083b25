"""Separates a change in Tigon's GPU time from the difference between two cards, two hosts and two runs.

A workload's floor and its peers are the controls: their code is the same in both results, and they ran in the same
rounds as Tigon. What they gained or lost is the card's doing, and is taken out of Tigon's change.
"""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tigon.bench.results import COLD_START, FIRST_PASS, TIGON, Key, Pass, Row, Spread, family
from tigon.report.estimates import Estimate, critical_value, excess_variance, log_time, pooled

T = TypeVar("T")

_FALSE_ALARM_RATE = 0.05  # of a whole comparison, however many rows it has
_FEWEST_ROUNDS = 3  # from which a spread means anything
_FEWEST_FOR_DRIFT = 4  # workloads or ops, for their median to stand for the rest
_OUTLIER = 3  # standard errors between a peer and the floor, beyond which the peer itself has changed
# The standard deviation of unchanged code between two runs, unless the peers show a larger one. The rounds of one run
# cannot show it. A threshold under twice this says that the runs repeat better, and lowers it.
_SCATTER = 0.01
_MOST_CARD_BIAS = 0.02  # by which a card may favour or slow all of Tigon's kernels against the controls
# A call this long can reach the card's power limit, which lowers the clock by an amount that differs between cards.
# These are the large matmuls and the training steps. Their drift and scatter are estimated apart from the others'.
_THROTTLED_MS = 10
_BUSY_HOST = 0.75  # host time over GPU time. A pass that waits from start to end has about 1.
_HOST_JITTER_MS = 0.02  # Python is never this punctual, so rounds that agree so closely did not wait for it
_GROSS = 0.5  # a row that cannot be judged finely still fails if it is this much slower than its controls explain


class Pair(NamedTuple):
    """One row of each result, with the same key. Both have a time."""

    old: Row
    new: Row

    @property
    def workload(self) -> tuple[str, str, str]:
        return self.new.op, self.new.workload, self.new.dtype

    @property
    def rounds(self) -> int:
        return min(map(_rounds, self))

    def change(self, column: str = "gpu_ms") -> Estimate:
        def estimate(row: Row) -> Estimate:
            return log_time(Spread(*(getattr(row, column + end) for end in ("_p20", "", "_p80"))), _rounds(row))

        return estimate(self.new).minus(estimate(self.old))


@dataclasses.dataclass(frozen=True)
class TimeChange:
    """A change in the time of one row, or of one pass of an op over several workloads."""

    pairs: list[Pair]
    change: float  # a fraction of the earlier time, with the card's share taken out
    noise: float  # the least change in that direction that chance would not explain


@dataclasses.dataclass(frozen=True)
class _Test:
    """The evidence on one row, or on several together. `change` has the card's share taken out."""

    pairs: list[Pair]
    change: Estimate
    bias: float  # the part of the change that Tigon's other ops share
    scatter: float  # the part of the variance that the op's workloads share, as they run the same kernels


def judge_times(pairs: Sequence[Pair], threshold: float) -> tuple[list[TimeChange], dict[Key, str]]:
    """Tigon's changes beyond both the noise and `threshold`, and its rows that cannot be judged, with the reasons."""
    # A first pass and a cold start are taken once, and time the compilers and the allocator.
    pairs = [pair for pair in pairs if not pair.new.rival.endswith((FIRST_PASS, COLD_START))]
    waited_before, waited_after = (_waiting([pair[side] for pair in pairs]) for side in (0, 1))
    doubts = dict.fromkeys(waited_before | waited_after, "may have waited for the host")
    doubts |= {pair.new.key: "too few rounds" for pair in pairs if pair.rounds < _FEWEST_ROUNDS}

    throttled = {pair.workload for pair in pairs if pair.old.is_tigon and (pair.old.gpu_ms or 0) >= _THROTTLED_MS}
    alike = _grouped(pairs, lambda pair: pair.workload in throttled)
    least = max(min(_SCATTER, threshold / 2), 1e-6) ** 2  # no variance may be 0, as it is divided by
    tests = {test.pairs[0].new.key: test for some in alike.values() for test in _row_tests(some, doubts, least)}
    by_op = _grouped((test for key, test in tests.items() if key not in doubts), _op_and_pass)
    op_tests = [_pooled_test(group) for group in by_op.values() if len(group) > 1]
    limit = critical_value(_FALSE_ALARM_RATE, len(tests) + len(op_tests))

    changes = []
    for key, test in tests.items():
        if (found := _beyond_noise(test, limit, threshold)) is None:
            continue
        # Waiting only adds time. So a row that no longer waits, and is slower all the same, has slower kernels.
        if found.change > 0 and key not in waited_after and test.pairs[0].rounds >= _FEWEST_ROUNDS:
            doubts.pop(key, None)
        if key not in doubts:
            changes.append(found)
    reported = {(change.pairs[0].new.key, change.change > 0) for change in changes}
    for test in op_tests:
        found = _beyond_noise(test, limit, threshold)
        if found and not any((pair.new.key, found.change > 0) in reported for pair in test.pairs):
            changes.append(found)
    for found in _gross_slowdowns(pairs, doubts):
        changes.append(found)
        del doubts[found.pairs[0].new.key]
    return changes, {key: doubts[key] for key in tests if key in doubts}


def _gross_slowdowns(pairs: Sequence[Pair], doubts: dict[Key, str]) -> list[TimeChange]:
    """A row in doubt may be bound by the host or by the card, so it is allowed the peers' worst change in either."""
    peers = [pair for pair in pairs if _is_unchanged_peer(pair)]
    hosts = [pair.new.host_ms / pair.old.host_ms for pair in peers if pair.old.host_ms and pair.new.host_ms]
    host = statistics.median(hosts or [1])
    beside, found = _grouped(peers, lambda pair: (pair.workload, pair.new.pass_)), []
    for pair in (pair for pair in pairs if pair.new.is_tigon and pair.new.key in doubts):
        controls = [math.exp(peer.change().value) for peer in beside.get((pair.workload, pair.new.pass_), [])]
        if not controls:
            continue
        if (change := math.exp(pair.change().value) / max(1, host, *controls) - 1) > _GROSS:
            found.append(TimeChange([pair], change, _GROSS))
    return found


def _waiting(rows: Sequence[Row]) -> set[Key]:
    """The rows in which the GPU may have waited for the host to launch its next kernel."""
    busy = {row.key for row in rows if row.host_ms is None or row.host_ms >= _BUSY_HOST * (row.gpu_ms or 0)}
    # A long backward pass hides a forward pass that waited.
    busy |= {key._replace(pass_=Pass.BOTH) for key in busy if key.pass_ is Pass.FORWARD}
    return {
        row.key for row in rows if row.key in busy and (row.gpu_ms_p80 or 0) - (row.gpu_ms_p20 or 0) > _HOST_JITTER_MS
    }


def _row_tests(pairs: Sequence[Pair], doubts: dict[Key, str], least_variance: float) -> Iterator[_Test]:
    """A test for each of Tigon's rows, in their order. The workloads are all throttled, or none is."""
    cards, scatter = _card_changes(pairs, doubts, least_variance)
    changes = {
        pair: pair.change().widened(scatter).minus(cards.get(pair.workload, Estimate(0, scatter)))
        for pair in pairs
        if pair.new.is_tigon
    }
    by_op = _grouped((pair for pair in changes if pair.new.key not in doubts), lambda pair: pair.new.op)
    op_changes = {op: statistics.median(changes[pair].value for pair in own) for op, own in by_op.items()}
    for pair, change in changes.items():
        bias = _card_bias([value for op, value in op_changes.items() if op != pair.new.op])
        yield _Test([pair], change, bias, scatter)


def _card_bias(other_ops: Sequence[float]) -> float:
    """The change that Tigon's other ops share. It is bounded, or a slower kernel in many ops would excuse itself."""
    unchanged = [change for change in other_ops if abs(change) <= 2 * _MOST_CARD_BIAS]
    if len(unchanged) < _FEWEST_FOR_DRIFT:
        return 0.0
    return max(-_MOST_CARD_BIAS, min(statistics.median(unchanged), _MOST_CARD_BIAS))


def _card_changes(
    pairs: Sequence[Pair], doubts: dict[Key, str], least_variance: float
) -> tuple[dict[Hashable, Estimate], float]:
    """How much slower the card ran each workload, and the variance of one unchanged implementation around that."""
    workloads = _grouped(pairs, lambda pair: pair.workload)
    floors, peers = {}, {}
    for workload, own in workloads.items():
        if with_floor := [pair for pair in own if pair.old.floor_ms and pair.new.floor_ms]:
            floors[workload] = max(with_floor, key=lambda pair: pair.rounds).change("floor_ms")
        whole_call = Pass.BOTH if any(pair.new.pass_ is Pass.BOTH for pair in own) else Pass.FORWARD
        peers[workload] = [
            pair.change()
            for pair in own
            if pair.new.pass_ is whole_call and pair.new.key not in doubts and _is_unchanged_peer(pair)
        ]
    gaps = [peer.minus(floor) for workload, floor in floors.items() for peer in peers[workload]]
    scatter = max(excess_variance(gaps) / 2, least_variance)  # a gap holds the scatter of both sides

    cards = {}
    for workload in workloads:
        controls = [peer.widened(scatter) for peer in peers[workload]]
        if workload in floors:
            floor = floors[workload].widened(scatter)
            controls = [floor, *(peer for peer in controls if _agree(peer, floor))]
        if controls:
            cards[workload] = pooled(controls)
    if (
        len(cards) >= _FEWEST_FOR_DRIFT
    ):  # the whole file's drift steadies a noisy floor, and stands in for a missing one
        median = statistics.median(card.value for card in cards.values())
        around = excess_variance([card.minus(Estimate(median, 0)) for card in cards.values()])
        drift = Estimate(median, max(around, least_variance))
        cards = {name: pooled([drift, cards[name]]) if name in cards else drift for name in workloads}
    return cards, scatter


def _agree(first: Estimate, second: Estimate) -> bool:
    gap = first.minus(second)
    return abs(gap.value) <= _OUTLIER * math.sqrt(gap.variance)


def _is_unchanged_peer(pair: Pair) -> bool:
    runs_tigon = TIGON in pair.new.rival or family(pair.new.rival) == "unfused"  # which is Tigon's ops, one by one
    old, new = ((row.torch_version, row.triton_version, row.transformers_version, row.rival_version) for row in pair)
    return not runs_tigon and old == new


def _op_and_pass(test: _Test) -> Key:
    return test.pairs[0].new.key._replace(workload="", dtype="")


def _pooled_test(tests: Sequence[_Test]) -> _Test:
    scatter = min(test.scatter for test in tests)
    change = pooled([test.change for test in tests]).widened(scatter)
    bias = statistics.fmean([test.bias for test in tests], [1 / test.change.variance for test in tests])
    return _Test([pair for test in tests for pair in test.pairs], change, bias, scatter)


def _beyond_noise(test: _Test, limit: float, threshold: float) -> TimeChange | None:
    """The test's change, if it is above the threshold and more than `limit` standard errors beyond the bias."""
    value, sign = test.change.value, math.copysign(1, test.change.value)
    noise = max(0, limit * math.sqrt(test.change.variance) + sign * test.bias)
    if abs(value) <= max(noise, math.log1p(threshold)):
        return None
    return TimeChange(test.pairs, math.expm1(value), abs(math.expm1(sign * noise)))


def _rounds(row: Row) -> int:
    return _FEWEST_ROUNDS if row.rounds is None else row.rounds


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
