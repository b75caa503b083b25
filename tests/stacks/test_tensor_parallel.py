"""Launches the checks in `tensor_parallel/` on real ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def launch(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).parent / "tensor_parallel" / "launch.py", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]


def test_two_ranks_in_a_line_and_four_in_a_square():
    launch("cpu", "gloo", "2", "not square and not at_length", "4", "square and not at_length")


@pytest.mark.gpu
def test_one_rank_with_nccl():
    launch("cuda", "nccl", "1", "pytorch_styles or compiles or same_bits or kernels_on_mixed")


@pytest.mark.gpu
def test_two_ranks_on_one_gpu():
    """Through gloo, which can sum tensors on a GPU. These checks need no other collective."""
    launch("cuda", "gloo", "2", "by_class or same_bits or tie_between")
