"""The `ranks_*.py` files here run under torchrun, on every rank at once. `test_tensor_parallel.py` launches them."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist


def pytest_configure(config):
    config.addinivalue_line("markers", "at_length: left out of the usual run, for its cost")


@pytest.fixture(scope="session")
def place():
    """This rank's device. All ranks share one GPU, if the launch asks for it."""
    place = torch.device(os.environ["RANKS_DEVICE"])
    if place.type == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(os.environ["RANKS_BACKEND"], timeout=datetime.timedelta(minutes=5))
    yield place
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def line(place):
    """All ranks on one axis. `init_device_mesh` would replace gloo with NCCL on a GPU."""
    return dist.DeviceMesh.from_group(dist.group.WORLD, place.type, mesh_dim_names=("tp",))


@pytest.fixture(scope="session")
def square(place):
    return dist.init_device_mesh(place.type, (2, 2), mesh_dim_names=("dp", "tp"))
