"""`tigon bench`. Nothing here judges a speed."""

import pytest
import torch
from rich.console import Console
from tiny_models import tiny_batch, tiny_model
from typer.testing import CliRunner

from tigon.bench.measure import FLOOR, TIGON, Figure, Meter
from tigon.bench.ops import rivals_of, time_workload
from tigon.bench.step import rival_steps
from tigon.cli import app
from tigon.cli.bench import table
from tigon.ops.spec import Workload, all_specs
from tigon.runtime import gate


def test_an_unknown_name_lists_the_known_ones():
    result = CliRunner().invoke(app, ["bench", "rmsnorm"], env={"COLUMNS": "300"})
    assert result.exit_code == 2 and "rms_norm" in result.output and "step" in result.output


def test_it_refuses_to_time_the_interpreter(monkeypatch):
    monkeypatch.setattr(gate, "INTERPRETED", True)
    result = CliRunner().invoke(app, ["bench", "rope"])
    assert result.exit_code == 2 and "needs a GPU" in result.output


def test_the_table_gives_ratios_to_the_floor_and_names_a_rival_that_did_not_fit():
    console = Console(width=100, record=True)
    console.print(table("title", {FLOOR: Figure(2.0), TIGON: Figure(2.5, 7_000_000), "eager": Figure(None)}))
    rows = [line.split() for line in console.export_text().splitlines()]
    assert [TIGON, "2.500", "1.250", "7"] in rows and ["eager", "out", "of", "memory"] in rows


def test_rivals_train_the_same_weights_and_leave_the_model_plain(pytorch_path):
    model, ids = tiny_model(), tiny_batch()["input_ids"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = rival_steps(model, optimizer, ids, without=("compile", "liger"))
    losses = [steps[name]() for name in (TIGON, "eager", TIGON)]
    assert losses[0] > losses[1] > losses[2]
    assert model(input_ids=ids, labels=ids).logits is not None


@pytest.mark.gpu
def test_memory_is_the_peak_above_the_inputs(device):
    spec = all_specs()["swiglu"]
    workload = Workload("small", lambda draw: spec.sample(draw, 64), bytes_moved=lambda given: 1)
    figures = time_workload(Meter(device, rounds=2), workload, rivals_of(spec, without=("compile", "liger")))
    assert list(figures) == [FLOOR, TIGON, "eager"]
    assert figures[TIGON].peak_bytes == 3 * 64 * 144 * 2  # the output and two gradients


@pytest.mark.gpu
def test_a_rival_that_runs_out_of_memory_does_not_stop_the_others(device):
    rivals = {size: lambda size=size: torch.empty(size, device=device) for size in (2**50, 128)}
    figures = Meter(device, rounds=2).compare(rivals)
    assert figures[2**50] == Figure(None) and figures[128].peak_bytes == 512
