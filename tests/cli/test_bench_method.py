"""How `tigon bench` judges results and shares out turns."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cli.bench_rig import CPU, HostMeter

from tigon.bench import measure, oracle
from tigon.bench.calls import DTYPE, Upstream
from tigon.bench.comparison import Comparison
from tigon.bench.results import TIGON, Pass, Spread, Status
from tigon.ops.linear_loss.spec import bare_matmuls
from tigon.ops.spec import Draw, all_specs


@pytest.mark.parametrize("name", [name for name, spec in all_specs().items() if spec.workloads[0].by_row])
def test_the_reference_in_pieces_is_the_whole_one(name, rig):
    spec = rig.specs[name]
    for workload in spec.workloads:
        given, upstream, sizes = workload.resized(64).build(Draw(DTYPE, CPU)), Upstream(CPU), []

        def watched(sizes=sizes, first=workload.by_row[0], **part):
            sizes.append(len(part[first]))
            return spec.reference(**part)

        pieces = oracle.in_pieces(watched, given, workload.by_row, upstream, wide=True)
        whole = oracle.in_pieces(spec.reference, given, (), upstream, wide=True)
        assert len(sizes) >= 4
        torch.testing.assert_close(pieces.tensors, whole.tensors, rtol=1e-5, atol=1e-6)


def test_a_prime_count_of_tokens_is_not_taken_one_by_one(rig):
    spec = rig.specs["linear_logprobs"]
    workload, reference = spec.workloads[0], mock.Mock(wraps=spec.reference)
    given, upstream = workload.resized(61).build(Draw(DTYPE, CPU)), Upstream(CPU)
    pieces = oracle.in_pieces(reference, given, workload.by_row, upstream, wide=True)
    whole = oracle.in_pieces(spec.reference, given, (), upstream, wide=True)
    assert reference.call_count == 4
    torch.testing.assert_close(pieces.tensors, whole.tensors, rtol=1e-5, atol=1e-6)


def with_gradient(change):
    """Passes the gate's gradient through `change`."""

    def fault(op, gate, up):
        gate = gate.view_as(gate)
        gate.register_hook(change)
        return op(gate, up)

    return fault


def last_row(value):
    return lambda x: x.index_fill(0, torch.tensor([len(x) - 1]), value)


FAULTS = {
    "output": lambda op, gate, up: op(gate, up) + gate.detach() / 4,
    "scaled gradient": with_gradient(lambda x: 1.1 * x),
    "one row of 32768": with_gradient(last_row(0)),
    "NaN": with_gradient(last_row(torch.nan)),
    "no gradient": lambda op, gate, up: op(gate.detach(), up),
    "no graph": lambda op, gate, up: op(gate, up).detach(),
    "shape": lambda op, gate, up: op(gate, up)[None],
}


def plant(rig, fault):
    """Gives it to Tigon and to a peer."""
    op = rig.specs["swiglu"].op
    faulty = functools.wraps(op)(lambda gate, up: fault(op, gate, up))
    rig.change("swiglu", op=faulty, peers={"peer": lambda: faulty})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_gets_no_figure(fault, rig):
    plant(rig, FAULTS[fault])
    rig.bench("swiglu", "--without", "compile", "--size", 32768 if "row" in fault else 32, code=1)
    assert {(row.rival, row.status, row.gpu_ms is None) for row in rig.rows()} == {
        (TIGON, Status.INACCURATE, True),
        ("peer", Status.INACCURATE, True),
        ("eager", Status.OK, False),
    }


def test_a_peer_may_be_less_accurate_than_tigon_may(rig):
    plant(rig, with_gradient(lambda x: 1.016 * x))
    rig.bench("swiglu", "--peer", "peer", code=1)
    ours, theirs = rig.rows(pass_=Pass.BOTH)
    assert (ours.status, theirs.status) == (Status.INACCURATE, Status.OK)
    assert ours.error == theirs.error == pytest.approx(0.016, abs=0.002)


def test_only_tigon_must_get_the_outputs_with_no_gradient_right(rig):
    op = rig.specs["cross_entropy_stats"].op
    faulty = functools.wraps(op)(lambda **given: (found := op(**given))._replace(predicted=found.predicted.roll(1)))
    rig.change("cross_entropy_stats", op=faulty, peers={"peer": lambda: faulty})
    rig.bench("cross_entropy_stats", "--peer", "peer", code=1)
    assert [row.status for row in rig.rows(pass_=Pass.BOTH)] == [Status.INACCURATE, Status.OK]


def test_a_peer_that_writes_over_everything_meets_the_same_values_each_time_and_harms_nobody(rig):
    reference, seen = rig.specs["swiglu"].reference, {"gate": [], "upstream": []}

    class Vandal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            seen["gate"].append(gate.clone())
            with torch.enable_grad():
                ctx.inputs = [x.detach().clone().requires_grad_() for x in (gate, up)]
                ctx.output = reference(*ctx.inputs)
            up.detach().zero_()
            return gate.detach().copy_(ctx.output)

        @staticmethod
        def backward(ctx, upstream):
            seen["upstream"].append(upstream.clone())
            gradients = torch.autograd.grad(ctx.output, ctx.inputs, upstream)
            upstream.zero_()
            return gradients

    peers = {"vandal": lambda: lambda gate, up: Vandal.apply(gate, up), "next": lambda: reference}
    rig.change("swiglu", peers=peers)
    rig.bench("swiglu", "--rounds", 4)
    assert {row.status for row in rig.rows()} == {Status.OK}
    for first, *later in seen.values():
        assert len(later) >= 4 and first.any() and all(torch.equal(first, x) for x in later)


@dataclasses.dataclass
class Scripted(HostMeter):
    """Time passes only when a run says so."""

    now: float = 0.0

    def __post_init__(self):
        HostMeter.__init__(self)

    def stamp(self):
        return self.now / 1000

    def run(self, forward, backward):
        def run(mark):
            self.now += next(forward)
            self.hold(70), self.hold(-50)
            mark(Pass.FORWARD)
            self.now += backward
            self.hold(10), self.hold(-30)
            mark(Pass.BACKWARD)

        return run


def test_passes_percentiles_and_peaks_come_from_one_turn():
    meter = Scripted()
    meter.hold(1000)
    comparison = Comparison(meter, rounds=6)
    forward = iter([9, 9, 9, 1, 2, 3, 4, 5, 100])  # three calls precede the rounds

    def lead_in():
        meter.now += 500

    measure.time_implementations(comparison, {"one": meter.run(forward, 10)}, turn_ms=40, lead_in=lead_in)
    figures = comparison.figures["one"]
    expected = {Pass.FORWARD: Spread(2, 3.5, 5), Pass.BACKWARD: Spread(10, 10, 10), Pass.BOTH: Spread(12, 13.5, 15)}
    assert figures.gpu == {part: pytest.approx(spread) for part, spread in expected.items()}
    assert figures.peak_bytes == {Pass.FORWARD: 70, Pass.BACKWARD: 30, Pass.BOTH: 70}


def test_a_peer_that_compiles_again_at_its_second_call_is_timed_after_that(rig, monkeypatch):
    reference, calls, clock = rig.specs["swiglu"].reference, itertools.count(1), [0.0]

    def peer(gate, up):
        clock[0] += 5.0 if next(calls) <= 2 else 0.002
        return reference(gate, up)

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(rig.meter, "stamp", lambda: clock[0])
    rig.change("swiglu", peers={"peer": lambda: peer})
    rig.bench("swiglu", "--peer", "peer", "--rounds", 6)
    (row,) = rig.rows(rival="peer", pass_=Pass.BOTH)
    assert (row.host_ms, row.rounds) == (pytest.approx(2), 6)


def test_the_floor_of_a_linear_loss_has_aligned_rows():
    given = {"hidden": torch.randn(5, 13), "linear_weight": torch.randn(17, 13, requires_grad=True)}
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
        bare_matmuls(given)()
    assert [call.kwargs["out"].shape for call in mm.call_args_list] == [(5, 24), (5, 16), (24, 16)]


def test_slow_implementations_get_few_turns_spread_over_shuffled_rounds():
    counts = {
        name: measure.turns_for(ms, 40, 15) for name, ms in {"a": 1, "b": 38, "slower": 120, "slow": 2000}.items()
    }
    assert counts == {"a": 15, "b": 15, "slower": 5, "slow": 3}
    order = measure.schedule(counts, 15)
    assert all(third.count("slow") == 1 for third in (order[:13], order[13:26], order[26:]))
    fast = [name for name in order if name in "ab"]
    assert set(zip(fast[::2], fast[1::2], strict=True)) == {("a", "b"), ("b", "a")}
