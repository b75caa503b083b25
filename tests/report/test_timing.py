"""How a comparison judges times: on two machines' stored results, and on rows with known noise."""

import dataclasses
import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
from made_up_results import row

from tigon.bench.results import Spread
from tigon.report import stored
from tigon.report.compare import compare
from tigon.report.estimates import log_time

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
SAME_KERNELS = ("7fc8065", "ebbd9dd")  # measured on two H100 machines
TIMES = ("gpu_ms_p20", "gpu_ms", "gpu_ms_p80")


def result(rows):
    return stored.Result(Path("made-up.csv"), list(rows))


@pytest.fixture(scope="module", params=[1, -1], ids=["forwards", "backwards"])
def machines(request):
    """Both results, cut to the rows that they share."""
    pair = stored.find_pair(*SAME_KERNELS[:: request.param], RESULTS)
    shared = set.intersection(*({each.key for each in side.rows} for side in pair))
    return [result(each for each in side.rows if each.key in shared) for side in pair]


def slowed(side, chosen, factor=1.1):
    def slow(each):
        return dataclasses.replace(each, **{name: factor * getattr(each, name) for name in TIMES})

    return result(slow(each) if each.is_tigon and chosen(each) else each for each in side.rows)


def regressions(before, after):
    return [change.key for change in compare(before, after).changes if change.worse]


@pytest.mark.parametrize("order", [1, -1])
def test_two_machines_raise_no_alarm(order):
    found = compare(*stored.find_pair(*SAME_KERNELS[::order], RESULTS))
    assert found.compared == 120 and [change for change in found.changes if change.worse] == []
    assert {(key.op, key.workload[:5], key.pass_) for key in found.unjudged} == {
        ("moe", "512 x", "backward"),
        ("moe", "512 x", "both"),
    }


def test_two_machines_raise_no_alarm_without_peers(machines):
    assert compare(*(result(each for each in side.rows if each.is_tigon) for side in machines)).changes == []


def test_any_op_that_is_a_tenth_slower_is_caught(machines):
    before, after = machines
    ops = {each.op for each in after.rows if each.is_tigon}
    assert len(ops) == 15
    for op in ops:
        assert {key.op for key in regressions(before, slowed(after, lambda each, op=op: each.op == op))} == {op}


def test_any_row_that_is_a_tenth_slower_is_caught_unless_it_is_throttled_or_waits(machines):
    before, after = machines
    unjudged = compare(before, after).unjudged
    judged = [each for each in after.rows if each.is_tigon and each.key not in unjudged]
    throttled = {each.key[:2] for each in judged if each.gpu_ms > 10}
    caught = {True: [], False: []}
    for planted in judged:
        found = regressions(before, slowed(after, lambda each, planted=planted: each is planted))
        assert {key.op for key in found} <= {planted.op}
        caught[planted.key[:2] in throttled].append(planted.key in found)
    assert caught[False] == [True] * 80
    # These move by up to 6% between the cards, which hides a slowdown most when the second card is the faster.
    assert len(caught[True]) == 36 and sum(caught[True]) >= (30 if before.label.startswith(SAME_KERNELS[0]) else 22)


def test_a_kernel_that_many_ops_share_is_not_taken_for_the_card(machines):
    before, after = machines

    def linear_loss(each):
        return each.op.startswith("linear_")

    found = regressions(before, slowed(after, linear_loss))
    assert found and all(map(linear_loss, found))
    assert regressions(before, slowed(after, linear_loss, 0.9)) == []


def timed(draw, name, ms, deviation, rounds=15):
    cuts = np.percentile([ms * draw.lognormvariate(0, deviation) for _ in range(rounds)], (20, 50, 80))
    return dict(zip((f"{name}_p20", name, f"{name}_p80"), cuts.tolist(), strict=True))


@pytest.mark.parametrize("rounds", [3, 15, 100])
def test_a_time_knows_its_own_standard_error(rounds):
    draw = random.Random(0)
    found = [log_time(Spread(*timed(draw, "ms", 2.0, 0.05, rounds).values()), rounds) for _ in range(1000)]
    claimed = math.sqrt(statistics.fmean(variance for _, variance in found))
    assert claimed == pytest.approx(statistics.stdev(value for value, _ in found), rel=0.25)


def test_noise_alone_is_no_regression_and_a_real_loss_is_found():
    """300 rows of 15 rounds, in which each time and each floor has a standard deviation of 2%."""
    draw = random.Random(0)

    def run(ms):
        return result(
            row(
                workload=str(n),
                rounds=15,
                host_ms=0.1,
                **timed(draw, "gpu_ms", ms, 0.02),
                **timed(draw, "floor_ms", 1, 0.02),
            )
            for n in range(300)
        )

    assert compare(run(2.0), run(2.0)).changes == []
    assert [change.worse for change in compare(run(2.0), run(2.4)).changes] == [True] * 300


def steady(ms=2.0, floor=1.0, **fields):
    return row(ms, floor, **{"rounds": 15, "host_ms": 0.1} | fields)


def test_workloads_that_are_too_noisy_alone_are_judged_together():
    before, after = (result(steady(ms, spread=0.1, workload=str(n)) for n in range(8)) for ms in (2.0, 2.2))
    (change,) = compare(before, after).changes
    assert change.worse and change.key.workload == "8 workloads" and "+10.0%" in change.description


def test_the_other_workloads_stand_in_for_a_missing_floor():
    def run(card, ms):
        others = (steady(2 * card, card, op=f"op {n}") for n in range(4))
        return result([*others, steady(ms * card, None)])

    assert regressions(run(1.0, 2.0), run(1.3, 2.0)) == []
    assert [key.op for key in regressions(run(1.0, 2.0), run(0.8, 2.2))] == ["rms_norm"]


@pytest.mark.parametrize("rival", ["fla, with Tigon", "unfused", "eager, cold start", "eager, first pass"])
def test_a_peer_that_is_no_control_excuses_nothing(rival):
    before, after = (result([steady(ms, None), steady(ms, None, rival=rival)]) for ms in (2.0, 2.2))
    assert len(regressions(before, after)) == 1


def test_a_peer_that_changed_by_itself_neither_accuses_nor_excuses():
    def run(ours, theirs):
        others = (steady(op=f"op {n}", rival=rival) for n in range(10) for rival in ("Tigon", "compile"))
        return result([*others, steady(ours), steady(theirs, rival="compile")])

    assert regressions(run(2.0, 4.0), run(2.0, 3.0)) == []
    assert len(regressions(run(2.0, 4.0), run(2.2, 5.0))) == 1


@pytest.mark.parametrize("op", ["padded", "packed", "qlora-8b", "short"])
def test_a_step_that_cannot_be_judged_finely_fails_if_it_doubles(op):
    before = stored.find_pair("c930cd4", "c930cd4", RESULTS)[0]
    assert op in {key.op for key in compare(before, before).unjudged}
    assert {key.op for key in regressions(before, slowed(before, lambda each: each.op == op, 2))} == {op}


def test_a_slower_host_excuses_a_row_that_waits_for_it():
    def run(ours, host, peer=4.0):
        others = (steady(op=f"op {n}", rival="eager", host_ms=0.1 * host) for n in range(3))
        return result([*others, steady(ours, host_ms=ours, spread=0.05), steady(peer, rival="eager", host_ms=None)])

    assert regressions(run(2.0, 1), run(4.0, 1))
    assert regressions(run(2.0, 1), run(4.0, 1.8)) == []
    assert regressions(run(2.0, 1), run(4.0, 1, peer=7.0)) == []
    assert regressions(run(2.0, 1), run(2.8, 0.5, peer=2.0)) == []


def test_which_rows_waited_for_the_host():
    waiting = {"host_ms": 3.0, "spread": 0.05}
    # The host was slow, but the rounds agree too closely to have depended on it.
    assert regressions(result([steady(host_ms=3.0)]), result([steady(2.2, host_ms=3.0)]))
    # Kernels that have become so slow that the host no longer matters.
    found = compare(result([steady(**waiting)]), result([steady(9.0, **waiting)]))
    assert [change.worse for change in found.changes] == [True] and not found.unjudged
    # A faster host is no improvement.
    found = compare(result([steady(**waiting)]), result([steady(1.0)]))
    assert not found.changes and found.unjudged
    # A forward pass that waits spoils the whole call, but not a backward pass that does not.
    passes = [steady(pass_="forward", **waiting), steady(20.0, pass_="backward", **waiting), steady(22.0, **waiting)]
    assert [key.pass_ for key in compare(result(passes), result(passes)).unjudged] == ["forward", "both"]
