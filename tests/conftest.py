"""Tests run the real kernels: on the GPU where there is one, and else under Triton's interpreter."""

import functools
import gc
import logging
import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors, or page faults take most time
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # on some CPUs, importing bitsandbytes asks the Hub for a kernel

import pytest
import torch
from quick_matmuls import speed_up_matmuls

HAS_GPU = torch.cuda.is_available() or torch.xpu.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read once, when Triton and Tigon are imported
    speed_up_matmuls()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
gc.set_threshold(20_000)  # at the usual 700, the collector slows the imports and the interpreter
# pytest adds a handler to each logger that does not propagate, and then torch.compile writes out every graph and guard.
logging.getLogger("torch.__trace").propagate = True


def with_a_large_stack(function):
    """CPython keeps frames in 16 KB chunks, and maps and unmaps one whenever a call crosses into it, as Dynamo's do."""
    __tracebackhide__ = True
    function()


# A frame of just over 1 MB gets a chunk of 2 MB, and its callees use the rest.
with_a_large_stack.__code__ = with_a_large_stack.__code__.replace(co_stacksize=2**17)


def pytest_addoption(parser):
    description = "run the convergence tests in full, on N seeds, in place of their short form"
    parser.addoption("--convergence-seeds", type=int, default=0, metavar="N", help=description)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    item.runtest = functools.partial(with_a_large_stack, item.runtest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from tigon.runtime.checks import MissingDtype
    from tigon.runtime.device import _read_limits, default_device

    try:
        return (yield)
    except MissingDtype:
        if _read_limits(default_device()).fp8 is None:  # a real A100, and not the limits that a fixture forces
            pytest.skip("needs fp8")
        raise


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """What outlives a module of tests is mostly imports: millions of objects, which each collection would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_replays():
    """A replay would pass over a function that this test replaces, or repeat one that the last test did."""
    from tigon.runtime import replay

    replay.forget()


@pytest.fixture(autouse=True)
def trl_gets_its_functions_back():
    """Liger's adapters replace them too, but only if an earlier test has imported TRL."""
    from tigon.compat import trl

    yield
    trl.uninstall()


@pytest.fixture(autouse=True)
def guards_hold_at_once():
    from patching.guard_check import checking_guards

    with checking_guards():
        yield


@pytest.fixture
def device():
    """Where tensors must be for the kernels to run."""
    from tigon.runtime.device import default_device

    return default_device() if HAS_GPU else torch.device("cpu")


@pytest.fixture
def pytorch_path():
    """CPU tensors take the PyTorch code, as on a laptop."""
    from tigon.runtime.dispatch import kernels_on_cpu

    with kernels_on_cpu(False):
        yield
