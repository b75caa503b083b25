"""Which commit `tigon bench` says that it measured, and `--commit`, on a repository built here."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import tigon
from tigon.bench import revisions
from tigon.bench.kernels import kernels_of
from tigon.bench.results import TIGON, Status
from tigon.ops.spec import Draw, all_specs

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")

DATE = "2025-03-04T05:06:07+00:00"
# What an early commit has of the package. Its swiglu lacks a gradient, and its cross_entropy_stats an option.
EARLY = {
    "__init__.py": '__version__ = "0.0.1"',
    "ops/__init__.py": "",
    "ops/spec.py": """
from types import SimpleNamespace
import torch.nn.functional as F

def all_specs():
    ops = {
        "swiglu": lambda gate, up: F.silu(gate) * up.detach(),
        "geglu": lambda gate, up: __import__("tigon.ops.late").ops.late.geglu(gate, up),
        "cross_entropy_stats": lambda logits, target: None,
    }
    return {name: SimpleNamespace(op=op) for name, op in ops.items()}
""",
    "ops/late.py": """
import torch.nn.functional as F

def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up
""",
}


def git(root, *words):
    environment = os.environ | {"GIT_COMMITTER_DATE": DATE, "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-C", root, "-c", "user.name=Test", "-c", "user.email=test@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout.strip()


def commit_all(root, tag):
    git(root, "add", "--all")
    git(root, "commit", "--message", tag)
    git(root, "tag", tag)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its tags are `empty`, `early`, and `today`, which has the whole package."""
    root, package = tmp_path / "a repository", tmp_path / "a repository" / revisions.PACKAGE
    (package / "ops").mkdir(parents=True)
    git(root, "init")
    (root / "README.md").write_text("first")
    commit_all(root, "empty")
    for name, text in EARLY.items():
        (package / name).write_text(text)
    commit_all(root, "early")
    shutil.rmtree(package)
    shutil.copytree(Path(tigon.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    commit_all(root, "today")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(revisions, "_RUNNING", package)
    monkeypatch.chdir(package)
    return root


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def leftovers(root):
    return [*(root.parent / "temporary").glob("tigon*"), *(name for name in sys.modules if name.startswith("tigon_"))]


def test_an_older_commit_is_judged_by_todays_reference_and_what_it_lacks_is_named(rig, repository):
    (repository / "README.md").write_text("work in progress")
    before = snapshot(repository)
    names = "swiglu", "geglu", "cross_entropy_stats", "relu_squared", "short"
    output = rig.bench(*names, "--peer", "eager", "--commit", "early", stated=False, code=1)
    assert "the commit has no relu_squared" in output and "'z_loss'" in output and "the commit has no patch" in output
    assert {row.op: row.status for row in rig.rows(rival=TIGON)} == {
        "swiglu": Status.INACCURATE,
        "geglu": Status.OK,
        **dict.fromkeys(names[2:], Status.UNSUPPORTED),
    }
    assert {row.op for row in rig.rows(rival="eager")} == {"swiglu", "geglu"}
    assert {(r.commit, r.dirty, r.commit_date.isoformat(), r.rival_version) for r in rig.rows(rival=TIGON)} == {
        (git(repository, "rev-parse", "early"), False, DATE, "0.0.1")
    }
    assert snapshot(repository) == before and not leftovers(repository)


def test_the_whole_package_runs_beside_itself(rig, repository, device):
    rig.bench("linear_dpo_loss", "short", "--peer", "eager", "--commit", "today", stated=False)
    assert [row.status for row in rig.rows(rival=TIGON)] == [Status.OK] * 6
    spec = all_specs()["rms_norm"]
    with kernels_of(repository, git(repository, "rev-parse", "today")) as kernels:
        tigon.testing.assert_accurate(kernels.op(spec), spec.reference, **spec.sample(Draw(torch.float32, device), 3))
        assert any(name.startswith("tigon_") and name.endswith("norm.kernels") for name in sys.modules)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_temporary_tree_goes_after_a_signal(number, rig, repository):
    def stop():
        assert leftovers(repository)
        signal.raise_signal(number)

    rig.change("geglu", peers={"stop": stop})
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        rig.bench("geglu", "--commit", "early", stated=False, code=128 + number)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not leftovers(repository)


def test_a_reference_that_names_nothing_to_measure_is_refused(rig, repository, monkeypatch, tmp_path):
    for reference, message in {"later": "names no commit", "--all": "names no commit", "empty": "has no src"}.items():
        assert message in rig.bench("geglu", f"--commit={reference}", stated=False, code=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "git rev-parse failed" in rig.bench("geglu", "--commit", "early", stated=False, code=2)
    assert not rig.output.exists() and not leftovers(repository)


def test_a_change_marks_the_tree_and_results_do_not(rig, repository):
    commit, output = git(repository, "rev-parse", "HEAD"), repository / "elsewhere"
    for name, folder in (("swiglu", repository / "benchmarks/results"), ("swiglu", output), ("geglu", output)):
        rig.bench(name, "--peer", "eager", "--output", folder, stated=False)
    assert [file.name[:13] for file in output.iterdir()] == [f"{commit[:12]}-"]
    (repository / "README.md").write_text("changed")
    rig.bench("swiglu", "--peer", "eager", stated=False)
    assert {(row.commit, row.dirty) for row in rig.rows()} == {(commit, True)}


def test_an_installed_package_is_known_by_its_release_even_inside_a_repository(rig, repository, monkeypatch):
    monkeypatch.setattr(revisions, "_RUNNING", repository / "site-packages" / "tigon")
    rig.bench("swiglu", "--peer", "eager", stated=False)
    assert {(row.commit, row.dirty, row.commit_date) for row in rig.rows()} == {(f"v{tigon.__version__}", False, None)}
