"""`tigon report --compare`, as a user runs it."""

import subprocess

import pytest
from made_up_results import commit, row, store
from typer.testing import CliRunner

from tigon.cli import app

GB = 10**9


def gpu_bound(number, options):
    host_ms = None if "status" in options else 0.1
    return row(number=number, **{"rounds": 15, "host_ms": host_ms} | options)


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


@pytest.fixture
def judge(tmp_path):
    """Compares two results, each given as the options of its rows."""

    def run(before, after, *options):
        files = [store(tmp_path, *(gpu_bound(n, r) for r in rows)) for n, rows in enumerate((before, after))]
        return report("--compare", *files, *options)

    return run


@pytest.mark.parametrize(
    ("before", "after", "code", "line"),
    [
        # With no spread, the noise is 1.645 standard errors, of 1% for Tigon and 1% for the floor.
        ({}, {"ms": 2.2}, 1, "time over the floor 2.000 -> 2.200 (+10.0% on equal cards, noise 2.4%)"),
        ({"ms": 2.2}, {}, 0, "time over the floor 2.200 -> 2.000 (-9.1% on equal cards, noise 2.3%)"),
        ({"ms": 8.0, "spread": 0.6}, {}, 0, "time over the floor 8.000 -> 2.000"),
        ({}, {"ms": 1.8, "floor": 0.8}, 1, "time over the floor 2.000 -> 2.250"),  # quicker, but on a quicker card
        ({}, {"ms": 3.0, "floor": 1.5}, 0, None),  # a slower card
        ({"spread": 0.2}, {"ms": 2.2}, 0, None),
        ({}, {"ms": 2.2, "spread": 0.2}, 0, None),
        ({"floor_spread": 0.2}, {"ms": 2.2}, 0, None),
        ({}, {"ms": 2.2, "floor_spread": 0.2}, 0, None),
        ({"spread": 0.2, "rounds": 200}, {"ms": 2.2, "rounds": 200}, 1, "time over the floor 2.000 -> 2.200"),
        ({}, {"ms": 2.03}, 0, None),  # no spread, but under the threshold
        ({"floor": None}, {"ms": 2.2, "floor": None}, 1, "GPU ms 2.000 -> 2.200"),
        ({"floor": None}, {"floor": 0.5}, 0, None),
        ({"peak_bytes": GB}, {"peak_bytes": 11 * GB // 10}, 1, "peak MB 1000.0 -> 1100.0"),
        ({"peak_bytes": 0}, {"peak_bytes": GB}, 1, "peak MB 0.0 -> 1000.0"),
        ({"peak_bytes": GB}, {"peak_bytes": GB // 2}, 0, "peak MB 1000.0 -> 500.0"),
        ({"peak_bytes": 512}, {"peak_bytes": 2**20}, 0, None),
        ({"peak_bytes": GB}, {}, 0, None),
        ({}, {"status": "out of memory"}, 1, "ok -> out of memory"),
        ({}, {"status": "inaccurate", "note": "dx"}, 1, "ok -> inaccurate (dx)"),
        ({}, {"status": "unsupported"}, 1, "ok -> unsupported"),
        ({"status": "out of memory"}, {"status": "failed"}, 1, "out of memory -> failed"),
        ({"status": "out of memory"}, {}, 0, "out of memory -> ok"),
        ({"status": "failed"}, {"status": "failed"}, 0, None),
    ],
)
def test_one_row(judge, before, after, code, line):
    result = judge([before], [after])
    assert result.exit_code == code
    _, *listed, summary = result.output.splitlines()
    assert summary == f"1 row compared: {'1 regression' if code else '0 regressions'}."
    if line is None:
        assert listed == []
    else:
        assert listed[0] == ("Regressions:" if code else "Improvements:")
        assert listed[1].startswith(f"  rms_norm / 1024 x 64 / bf16 / both: {line}")


def test_the_threshold_can_be_set(judge):
    assert judge([{}], [{"ms": 2.03}], "--threshold", 1).exit_code == 1
    assert judge([{}], [{"ms": 2.2}], "--threshold", 15).exit_code == 0
    assert judge([{}], [{}], "--threshold", 0).exit_code == 0


def test_only_tigon_and_its_variants_are_judged(judge):
    assert judge([{}, {"rival": "Liger"}, {"rival": "eager"}], [{}, {"rival": "Liger", "ms": 9.0}]).exit_code == 0
    result = judge([{"rival": "Tigon, compiled"}], [{"rival": "Tigon, compiled", "ms": 9.0}])
    assert result.exit_code == 1 and "both / Tigon, compiled: time" in result.output


def test_a_first_pass_is_judged_by_its_memory_and_not_by_its_time(judge):
    first = {"rival": "Tigon, first pass", "peak_bytes": GB}
    assert judge([first], [first | {"ms": 9.0}]).exit_code == 0
    assert judge([first], [first | {"peak_bytes": 2 * GB}]).exit_code == 1


def test_a_cold_start_is_judged_by_its_status_and_not_by_its_time(judge):
    cold = {"rival": "Tigon, cold start", "floor": None}
    assert judge([cold], [cold | {"ms": 9.0}]).output.splitlines()[1:] == ["1 row compared: 0 regressions."]
    assert judge([cold], [cold | {"status": "failed"}]).exit_code == 1


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ({"host_ms": 3.0, "spread": 0.05}, "may have waited for the host"),
        ({"host_ms": None, "spread": 0.05}, "may have waited for the host"),
        ({"rounds": 2}, "too few rounds"),
    ],
)
def test_a_time_that_says_nothing_of_the_kernels_is_listed_and_passes(judge, after, reason):
    result = judge([{}], [{"ms": 3.0, **after}])
    assert result.exit_code == 0
    assert result.output.splitlines()[1:3] == [
        "Times not judged:",
        f"  rms_norm / 1024 x 64 / bf16 / both: GPU ms 2.000 -> 3.000 ({reason})",
    ]
    assert judge([{"peak_bytes": GB}], [{"ms": 3.0, "peak_bytes": 2 * GB, **after}]).exit_code == 1


def test_without_a_floor_an_unchanged_peer_stands_in(judge):
    def rows(ours, theirs, torch="2.11"):
        shared = {"floor": None, "torch_version": torch}
        return [{"ms": ours, **shared}, {"ms": theirs, "rival": "eager", **shared}]

    assert judge(rows(2.0, 4.0), rows(3.0, 6.0)).exit_code == 0
    assert "GPU ms 2.000 -> 3.000 (+20.0% on equal cards" in judge(rows(2.0, 4.0), rows(3.0, 5.0)).output
    upgraded = judge(rows(2.0, 4.0), rows(3.0, 6.0, torch="2.14"))
    assert "2.000 -> 3.000 (+50.0%" in upgraded.output and "Also changed: torch 2.11 -> 2.14" in upgraded.output


def test_missing_rows_count_unless_allowed(judge):
    before = [{}, {"workload": "gone"}, {"op": "rope"}, {"op": "rope", "pass_": "forward"}]
    result = judge(before, [{}])
    assert result.exit_code == 1
    assert "  rope: 2 rows\n  rms_norm / gone / bf16 / both\n1 row compared: 3 regressions." in result.output
    assert judge(before, [{}], "--allow-missing").exit_code == 0


def test_a_new_row_counts_only_if_it_is_wrong(judge):
    assert judge([{}], [{}, {"op": "rope"}, {"op": "moe", "status": "out of memory"}]).exit_code == 0
    assert "absent -> inaccurate" in judge([{}], [{}, {"op": "rope", "status": "inaccurate"}]).output


def test_what_cannot_be_compared_is_refused(judge):
    devices = judge([{}], [{"device": "Other GPU"}])
    assert devices.exit_code == 2 and "different devices" in devices.stderr and "Other GPU" in devices.stderr
    disjoint = judge([{}, {"rival": "eager"}], [{"op": "rope"}, {"rival": "eager"}], "--allow-missing")
    assert disjoint.exit_code == 2 and "no row of Tigon's in common" in disjoint.stderr


def test_text_stays_text_in_the_terminal(judge):
    result = judge([{}], [{"status": "failed", "note": "[red]\x1b[2J\n::error::"}])
    assert r"([red]\x1b[2J ::error::)" in result.output


def test_commits_are_found_in_the_folder(tmp_path):
    store(tmp_path, row())
    store(tmp_path, row(device="Other GPU"))
    second = store(tmp_path, row(number=1))
    store(tmp_path, row(3.0, number=1, dirty=True))
    store(tmp_path, row(1.0, commit="v0.1.0"))
    store(tmp_path, row(commit="v0.1.0.post1"))
    (tmp_path / "broken.csv").write_text("not a result")

    def run(*names):
        return report(tmp_path, "--compare", *names)

    assert run(commit(0)[:7], commit(1)).output.startswith(f"{commit(0)[:12]} -> {commit(1)[:12]} on Made-up GPU\n")
    assert run(commit(0), second).exit_code == 0
    assert run(commit(1), f"{commit(1)[:7]}+dirty").exit_code == 1
    assert run("v0.1.0", commit(1)).exit_code == 1
    for names, message in {
        (commit(0), commit(0)): "more than one pair",
        (commit(0), commit(2)): "neither a file nor a commit",
        (commit(0), commit(1)[:12] + "0000"): "neither a file nor a commit",
        (commit(0), "gone.csv"): "gone.csv: No such file",
        (commit(0), tmp_path / "broken.csv"): "broken.csv, row 1",
    }.items():
        assert (result := run(*names)).exit_code == 2 and message in result.stderr


def test_git_names_a_commit_too(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    for ms in (2.0, 3.0):
        git("commit", "-q", "--allow-empty", "-m", "step")
        store(tmp_path, row(ms, commit=git("rev-parse", "HEAD")))
    assert report(tmp_path, "--compare", "HEAD~1", "HEAD").exit_code == 1
    assert report(tmp_path, "--compare", "HEAD", "HEAD~1").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --output"),
        (["--output", "page.html", "--allow-missing"], "apply only"),
        (["--compare", "a", "b", "--threshold", "nan"], "not a percentage"),
    ],
)
def test_bad_options(arguments, message):
    assert (result := report(*arguments)).exit_code == 2 and message in result.stderr
