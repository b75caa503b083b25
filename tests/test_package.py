"""The package's shape: which way imports point, and what importing it needs."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import tigon

SOURCE = Path(tigon.__file__).parent
LAYERS = ["runtime", "ops", "losses", "nn", "patching", "compat", "testing", "bench", "report", "demo", "cli"]


def modules():
    for file in SOURCE.glob("*/**/*.py"):
        yield file.relative_to(SOURCE), file.read_text()


def imported_names(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path, text in modules():
        allowed = [*LAYERS[: LAYERS.index(path.parts[0]) + 1], "__version__"]
        used = {name.split(".")[1] for name in imported_names(text) if name.startswith("tigon.")}
        assert used <= set(allowed), path


def test_only_the_runtime_names_cuda():
    assert [path for path, text in modules() if "torch.cuda" in text and path.parts[0] != "runtime"] == []


def run(program):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr


def test_import_is_light():
    run("""
import sys, torch, tigon
assert not {"transformers", "trl", "triton", "torch._dynamo"} & set(sys.modules)
assert not torch.cuda.is_initialized()
""")


def test_every_op_runs_without_triton_and_transformers():
    run("""
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, tigon, tigon.cli
from tigon.ops.spec import Draw, all_specs
for spec in all_specs().values():
    tigon.testing.assert_accurate(spec.op, spec.reference, **spec.sample(Draw(torch.float32, torch.device("cpu")), 5))
""")
