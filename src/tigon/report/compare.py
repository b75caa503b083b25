"""Decides what became worse between two results. Only Tigon's rows are judged."""

import dataclasses
from collections.abc import Iterator

from tigon.bench.results import Key, ResultsError, Row, Status
from tigon.report.stored import Result
from tigon.report.timing import Pair, TimeChange, judge_times

THRESHOLD = 0.02  # a smaller change is not worth a failed build, however certain it is
_ALLOCATOR_SLACK = 2**21  # PyTorch may hand out a block that is this much larger than was asked for
_FAULTS = (Status.INACCURATE, Status.FAILED)


@dataclasses.dataclass(frozen=True)
class Change:
    key: Key
    worse: bool
    description: str


@dataclasses.dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    unjudged: dict[Key, str]  # rows whose times say nothing of the kernels, with those times and the reason
    missing: list[Key]  # ok before, and absent after
    compared: int  # the number of Tigon's rows that both results have


def compare(before: Result, after: Result, threshold: float = THRESHOLD) -> Comparison:
    """A change counts if it is beyond the noise, and also beyond `threshold`, which is a fraction."""
    if before.device != after.device:
        raise ResultsError(
            f"{before.path} is from {before.device} and {after.path} from {after.device}; "
            "results from different devices cannot be compared"
        )
    earlier, later = ({row.key: row for row in result.rows} for result in (before, after))
    if not (compared := sum(row.is_tigon for key, row in later.items() if key in earlier)):
        raise ResultsError(f"{before.path} and {after.path} have no row of Tigon's in common")
    timed = [
        Pair(earlier[key], row)
        for key, row in later.items()
        if key in earlier and earlier[key].status is row.status is Status.OK
    ]
    in_time, doubts = judge_times(timed, threshold)
    changes = [_describe_time(change) for change in in_time]
    for key, row in later.items():
        if row.is_tigon:
            changes += _changes_in_status_or_memory(earlier.get(key), row, threshold)
    unjudged = {
        key: f"GPU ms {earlier[key].gpu_ms:#.4g} -> {later[key].gpu_ms:#.4g} ({reason})"
        for key, reason in doubts.items()
    }
    missing = [key for key, row in earlier.items() if row.is_tigon and row.status is Status.OK and key not in later]
    return Comparison(changes, unjudged, missing, compared)


def _describe_time(found: TimeChange) -> Change:
    old, new = found.pairs[0]
    key = new.key
    if len(found.pairs) > 1:
        dtypes = " and ".join(dict.fromkeys(pair.new.dtype for pair in found.pairs))
        key, figures = key._replace(workload=f"{len(found.pairs)} workloads", dtype=dtypes), "GPU time together"
    elif old.ratio and new.ratio:
        figures = f"time over the floor {old.ratio:#.4g} -> {new.ratio:#.4g}"
    else:
        figures = f"GPU ms {old.gpu_ms:#.4g} -> {new.gpu_ms:#.4g}"
    return Change(key, found.change > 0, f"{figures} ({found.change:+.1%} on equal cards, noise {found.noise:.1%})")


def _changes_in_status_or_memory(old: Row | None, new: Row, threshold: float) -> Iterator[Change]:
    was = old.status if old else "absent"
    if old and old.status is new.status is Status.OK:
        yield from _change_in_memory(old, new, threshold)
    elif was != new.status and (was is Status.OK or new.status in _FAULTS):
        yield Change(new.key, True, f"{was} -> {new.status}" + (f" ({new.note})" if new.note else ""))
    elif old and new.status is Status.OK:
        yield Change(new.key, False, f"{was} -> {new.status}")


def _change_in_memory(old: Row, new: Row, threshold: float) -> Iterator[Change]:
    if old.peak_bytes is None or new.peak_bytes is None:
        return
    growth = new.peak_bytes - old.peak_bytes
    if abs(growth) > max(_ALLOCATOR_SLACK, threshold * old.peak_bytes):
        yield Change(new.key, growth > 0, f"peak MB {old.peak_bytes / 1e6:.1f} -> {new.peak_bytes / 1e6:.1f}")
