"""`tigon run`, in real processes. Importing PyTorch takes seconds, so each run checks several things."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tigon
from tigon.cli import app
from tigon.compat.liger.startup.sitecustomize import FOLDER

TIGON = [sys.executable, "-m", "tigon"]
# It asks where Liger would come from, which takes no import of PyTorch.
REPORT = """
import importlib.metadata, importlib.util, json, os, sys
spec = importlib.util.find_spec("liger_kernel")
environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
own = [sys.argv, __name__, sys.path, environment, list(sys.flags), sys.stdout.write_through, hasattr(sys, "mine")]
liger = spec and [os.path.dirname(spec.origin), importlib.metadata.version("liger_kernel")]
report = {"own": own, "liger": liger, "rank": os.environ.get("RANK"), "torch": "torch" in sys.modules}
sys.stdout.write(json.dumps(report) + "\\n")  # in one piece, since the ranks share the pipe
"""


def started(command, folder):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(tigon.__file__).parents[1]), str(folder / "site")])
    }
    environment.pop("PYTHONUNBUFFERED", None)
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def reports(result):
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


@pytest.mark.parametrize(
    ("options", "program", "ending"),
    [(["-u", "-b"], ["jobs/train.py"], "raise KeyError('lost')"), ([], ["-m", "jobs.train"], "sys.exit(7)")],
    ids=["script", "module"],
)
def test_a_program_runs_as_under_python(options, program, ending, tmp_path):
    for name, text in {
        "jobs/train.py": REPORT + ending,
        "site/sitecustomize.py": "import sys; sys.mine = 1",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    program = [*program, "--help", "-m", "--", "two words", "--version"]
    plain = started([sys.executable, *options, *program], tmp_path)
    result = started([sys.executable, *options, "-m", "tigon", "run", *program], tmp_path)
    assert (result.returncode, result.stderr) == (plain.returncode, plain.stderr) and plain.returncode
    (report,), (expected,) = reports(result), reports(plain)
    assert report["own"] == expected["own"] and report["own"][-1]
    assert report["liger"] == [FOLDER, "0.8.7"] and not report["torch"]


def test_install_reaches_a_spawned_worker_and_importing_tigon_alone_changes_nothing(tmp_path):
    (tmp_path / "train.py").write_text("""
import multiprocessing, os, sys

def work():
    from liger_kernel.transformers import LigerRMSNorm, apply_liger_kernel_to_llama
    from liger_kernel.chunked_loss.dpo_loss import LigerFusedLinearDPOLoss
    assert "transformers" not in sys.modules
    return LigerRMSNorm(4)

if __name__ == "__main__":
    import torch
    before = list(sys.meta_path), dict(os.environ)
    import tigon
    assert (sys.meta_path, dict(os.environ)) == before
    tigon.compat.liger.install()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert type(pool.apply(work)) is tigon.compat.liger.transformers.LigerRMSNorm
""")
    result = started([sys.executable, "train.py"], tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_every_rank_of_a_launcher_gets_the_adapters(launcher, tmp_path):
    (tmp_path / "train.py").write_text(REPORT)
    if launcher == "accelerate":
        pytest.importorskip("accelerate")
        command, ranks = ["accelerate", "launch", "--cpu"], 1
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        command, ranks = ["torchrun", "--nproc-per-node=2", *address], 2
    result = started([*TIGON, "run", *command, "train.py", "--steps", "3"], tmp_path)
    assert result.returncode == 0, result.stderr
    assert len({report["rank"] for report in reports(result)}) == ranks
    for report in reports(result):
        assert (report["own"][0], report["liger"]) == (["train.py", "--steps", "3"], [FOLDER, "0.8.7"])


def test_a_python_without_tigon_is_left_alone_and_says_so(tmp_path):
    program = "import site; site.execsitecustomize(); import liger_kernel"
    environment = os.environ | {"PYTHONPATH": FOLDER}
    result = subprocess.run([sys.executable, "-S", "-c", program], env=environment, cwd=tmp_path, capture_output=True)
    assert result.stderr.count(b"Error") == 1 and b"No module named 'liger_kernel'" in result.stderr
    assert b"cannot import Tigon" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Missing argument"), (["nowhere.py"], "no script or command"), (["--fast", "train.py"], "No such option")],
)
def test_a_wrong_command_line_is_explained(arguments, message):
    result = CliRunner().invoke(app, ["run", *arguments])
    assert result.exit_code == 2 and message in result.output


def test_a_command_that_cannot_be_started_is_explained(without_liger, tmp_path, monkeypatch):
    (command := tmp_path / "train").write_text("print('no line names my interpreter')")
    command.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    result = CliRunner().invoke(app, ["run", "./train"])
    assert result.exit_code == 2 and "cannot be started" in result.output


def test_the_usage_line_brackets_the_arguments_once():
    usage = CliRunner().invoke(app, ["run", "--help"]).output
    assert "ARGS" in usage and "[[" not in usage
