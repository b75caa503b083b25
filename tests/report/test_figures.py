"""The docs' tables and chart come from a stored result."""

import gzip
import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from made_up_results import commit, row, store

from tigon.bench.jobs import choose_jobs
from tigon.bench.results import ResultsError

pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[2]
figures = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "figures.py")))


def labels(svg):
    """A chart's words and numbers. The rest of it changes with matplotlib's release."""
    return [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def region(marker):
    return f"<!-- generated: {marker} -->\nstale\n<!-- end -->\n"


@pytest.fixture
def result(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("# Read me\n")
    step = {"op": "Qwen3-0.6B", "workload": "Qwen3-0.6B, 512 tokens", "floor": 50.0, "torch_version": "2.11.0"}
    return store(
        tmp_path / "results",
        row(100.0, peak_bytes=10 * 10**9, **step),
        row(80.0, peak_bytes=20 * 10**9, rival="compile", **step),
        row(rival="Liger", rival_version="0.8.7", status="out of memory", **step),
        row(9.0, pass_="forward", rival_version="0.1.0"),
        row(1.101, peak_bytes=8 * 10**6),
        row(1.104, peak_bytes=4 * 10**6, rival="Liger"),
        row(1.5, op="rope", workload="a|b <i> *"),
        row(1.25, op="rope", workload="a|b <i> *", rival="unfused", rival_version="0.1.0"),
        row(0.0125, None, op="skinny_linear", dtype="fp8", pass_="forward"),
    )


def test_the_docs_match_the_result_that_they_name():
    for path, content in figures.generate(ROOT, *figures.shown_results(ROOT)).items():
        view = labels if path.suffix == ".svg" else str
        assert view(path.read_text(encoding="utf-8")) == view(content), f"{path} is stale: run docs/figures.py"


def test_a_workload_is_shown_from_the_first_result_that_has_it(tmp_path, result):
    step = {"op": "Qwen3-0.6B", "workload": "Qwen3-0.6B, 512 tokens", "peak_bytes": 10**10}
    later = store(tmp_path / "later", row(77.0, **step))
    (page := tmp_path / "README.md").write_text(region("source") + region("table steps ops"))
    page.write_text(text := figures.generate(tmp_path, later, result)[page])
    assert "77.0" in text and "100.0" not in text and "80.0" not in text
    assert ": `rms_norm`, `rope`, `skinny_linear`." in text
    assert figures.shown_results(tmp_path) == [later, result]


def test_tables_show_every_peer_and_who_wins(tmp_path, result):
    page = tmp_path / "docs" / "speed.md"
    page.write_text(f"Before\n{region('source')}{region('table steps')}Between\n{region('table ops')}After\n")
    expected = f"""Before
<!-- generated: source -->

Measured at [{commit(0)[:12]}](../results/{result.name}) on one Made-up GPU, with torch 2.11.0, Liger 0.8.7.

<!-- end -->
<!-- generated: table steps -->

| | Floor, ms | Tigon | `torch.compile` | Liger |
|---|---|---|---|---|
| Qwen3-0.6B, 512 tokens | 50.0 | 100.0 / **10.0** | **80.0** / 20.0 | out of memory |

<!-- end -->
Between
<!-- generated: table ops -->

| | Floor, ms | Tigon | Liger | Others |
|---|---|---|---|---|
| rms_norm, 1024 x 64 | 1.00 | **1.10** / 8 | **1.10** / **4** | |
| rope, a\\|b \\<i\\> \\* | 1.00 | 1.50 | | unfused: **1.25** |
| skinny_linear, 1024 x 64, fp8, forward | | 0.0125 ms | | |

<!-- end -->
After
"""
    assert figures.generate(tmp_path, result) == {page: expected}
    page.write_text(expected)
    assert figures.generate(tmp_path, *figures.shown_results(tmp_path)) == {page: expected}


def test_a_table_leaves_out_what_only_the_charts_need_and_what_all_its_rows_share(tmp_path, result):
    own, *_, smallest = (job.workload for job in choose_jobs(["quantize_fp8"]))
    rows = [row(2.0, op="quantize_fp8", workload=name, pass_="forward", peak_bytes=8192) for name in (own, smallest)]
    (tmp_path / "README.md").write_text(region("source") + region("table ops"))
    [page] = figures.generate(tmp_path, store(tmp_path / "others", *rows)).values()
    assert f"|---|---|---|\n| {own} | 1.00 | 2.00 |\n\n" in page


def generated(tmp_path, result, marker):
    (tmp_path / "README.md").write_text(region("source") + region("table steps") + region(marker))
    [page] = figures.generate(tmp_path, result).values()
    return [part.partition("<!-- end")[0].strip() for part in re.split(r"<!-- generated: .*", page)[2:]]


def test_first_passes_and_cold_starts_have_tables_of_their_own(tmp_path, result):
    step = {"op": "padded", "workload": "8 chat samples of up to 2048 tokens", "floor": None}
    times = {"Tigon": 70.0, "Tigon, first pass": 90.0, "Tigon, cold start": 21400.0}
    stored = store(tmp_path / "others", *[row(ms, rival=name, peak_bytes=None, **step) for name, ms in times.items()])
    for marker, cell in {"first-pass": "90.0", "cold-start": "21"}.items():
        tables = generated(tmp_path, stored, f"{marker} steps")
        assert tables == [f"| | Tigon |\n|---|---|\n| 8 chat samples | {x} |" for x in ("70.0", cell)]


def test_every_win_of_a_peer_is_listed(tmp_path, result):
    (tmp_path / "docs" / "ops.md").write_text(region("table ops"))
    (page := tmp_path / "README.md").write_text(
        region("source") + region("table steps") + region("peer-wins steps ops")
    )
    wins = figures.generate(tmp_path, result)[page].partition("Its time over Tigon's |\n|---|---|---|\n")[2]
    assert wins.splitlines()[:3] == [
        "| Qwen3-0.6B, 512 tokens | `torch.compile` | 0.80 |",
        "| rope, a\\|b \\<i\\> \\* | unfused | 0.83 |",
        "",
    ]


def test_the_table_of_training_loops(tmp_path, result):
    stored = store(tmp_path / "others", row(9.0, op="short", workload="512 tokens"))
    run = {"scenario": "short", "loop": "Trainer", "graphs": True, "ms": 30.04, "reserved_bytes": 10**10}
    stored.with_suffix(".loops.jsonl").write_text(
        json.dumps(run) + "\n" + json.dumps(run | {"graphs": False, "ms": 40})
    )
    assert generated(tmp_path, stored, "loops")[1].endswith(
        "| Llama-3.2-1B, 1 x 512 tokens | 40.0 / 10.0 | 30.0 / 10.0 |"
    )


def test_the_summary_of_verify_counts_failures(tmp_path, result):
    def check(dtype, passed, *errors):
        tensors = [{"error": ours, "reference_error": theirs, "limits": {"size": 3}} for ours, theirs in errors]
        return {"dtype": dtype, "passed": passed, "tensors": tensors}

    checks = [
        check("float32", True, (1, 2), (1, 2), (0, 0)),
        check("bfloat16", True, (1, 1), (2, 1)),
        check("bfloat16", False, (7, 1), (None, 1)),
    ]
    report = {"environment": {"device": "Made-up GPU"}, "checks": checks, "left_out": [{}]}
    result.with_suffix(".verify.json.gz").write_bytes(gzip.compress(json.dumps(report).encode()))
    (tmp_path / "README.md").write_text(region("source") + region("table steps ops") + region("verify"))
    [page] = figures.generate(tmp_path, result).values()
    assert "| bfloat16 | 1 of 2 | 2.00 | 6.00 |\n| float32 | 1 of 1 | 0.50 | 0.50 |\n" in page
    assert "on one Made-up GPU. 1 left out for size." in page


def test_the_chart(tmp_path, result):
    (tmp_path / "README.md").write_text(region("source") + region("table steps ops") + region("chart Qwen3-0.6B"))
    files = figures.generate(tmp_path, result)
    assert "](docs/steps.svg)" in files[tmp_path / "README.md"]
    assert labels(files[tmp_path / "docs" / "steps.svg"]) == [
        *("torch.compile", "Tigon", "Liger"),
        *("80 ms, 20.0 GB", "100 ms, 10.0 GB", "out of memory"),
        *("Qwen3-0.6B", "512 tokens"),
        "A training step on one Made-up GPU: time and peak memory",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (region("source") + region("table steps ops -rope"), "no table shows rope"),
        (region("table steps ops"), "no page says which result"),
        (region("table moe"), "have no rows for 'moe'"),
        (region("verify"), "verify.json.gz is missing"),
        (region("tabel ops"), "kind is 'tabel'"),
        ("<!-- generated: source -->\nProse that must not be lost.\n" + region("table ops"), "<!-- end -->"),
    ],
)
def test_a_faulty_page_is_refused(tmp_path, result, text, message):
    (tmp_path / "README.md").write_text(text)
    with pytest.raises(ResultsError, match=re.escape(message)):
        figures.generate(tmp_path, result)
