"""`tigon bench skinny_linear`. Nothing here judges a speed."""

import pytest
import torch
from rich.console import Console

from tigon.bench import skinny
from tigon.bench.measure import Meter
from tigon.cli.bench import skinny_table


def test_the_table_gives_each_speed_and_their_geometric_mean():
    console = Console(width=100, record=True)
    console.print(
        skinny_table([skinny.Timing((8, 16), "fp8", 1, 2.0, 8.0), skinny.Timing((8, 16), "bf16", 4, 5.0, 5.0)])
    )
    rows = [line.split() for line in console.export_text().splitlines()]
    assert ["8", "x", "16", "fp8", "1", "2.0", "8.0", "4.000"] in rows
    assert ["geometric", "mean", "2.000"] in rows and ["least", "1.000"] in rows


@pytest.mark.parametrize("fp8", [False, True])
def test_the_rivals_compute_one_product_on_distinct_weights(fp8, device, monkeypatch):
    monkeypatch.setattr(skinny, "_ROTATED_BYTES", 4096)
    weights = skinny.draw_weights((32, 64), fp8, device)
    assert len({weight.data_ptr() for weight in weights}) * weights[0].nbytes > 4096
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
    signs = weights[0].float().sign().to(weights[0].dtype)  # their sums are exact in any order
    ours, theirs = (product(signs) for product in skinny.products(x * 448, fp8).values())
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
def test_every_row_count_is_timed(device, monkeypatch):
    monkeypatch.setattr(skinny, "_ROTATED_BYTES", 2**20)
    monkeypatch.setattr(skinny, "SHAPES", [(512, 512)])
    timings = list(skinny.time_products(Meter(device, rounds=2)))
    assert [timing.rows for timing in timings if timing.dtype == "bf16"] == [1, 4, 16]
