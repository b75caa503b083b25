import os
import sys
from unittest import mock

import numpy as np
import pytest

import tigon


@pytest.fixture
def restored():
    """Takes back what the adapters do to the whole process."""
    with mock.patch.dict(os.environ):
        yield
        tigon.compat.liger.uninstall()


@pytest.fixture
def without_liger(restored):
    """Other tests import the real Liger. It is set aside, as if they had not."""
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "liger_kernel"}
    yield
    tigon.compat.liger.uninstall()
    for name in [name for name in sys.modules if name.partition(".")[0] == "liger_kernel"]:
        del sys.modules[name]
    sys.modules.update(real)


@pytest.fixture
def installed(without_liger):
    tigon.compat.liger.install()


@pytest.fixture
def runnable_liger(monkeypatch, device):
    """Lets the real Liger's kernels run quickly and in full fp32, also under the interpreter."""
    pytest.importorskip("liger_kernel.ops")
    import triton.language as tl
    from triton.runtime import Autotuner

    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    # The interpreter has no libdevice.
    intrinsics = {"rsqrt": lambda x: tl.rsqrt(x), "tanh": lambda x: 2 / (1 + tl.exp(-2 * x)) - 1}
    for name, module in list(sys.modules.items()):
        if name.startswith("liger_kernel.ops."):
            for key, value in list(vars(module).items()):
                if isinstance(value, Autotuner):
                    monkeypatch.setattr(value, "configs", value.configs[:1])
                elif key in intrinsics and device.type == "cpu":
                    monkeypatch.setattr(module, key, intrinsics[key])
    if device.type == "cpu":
        from triton.runtime import interpreter

        import tigon.runtime.triton_utils  # noqa: F401  (it mends the interpreter, which Liger needs too)

        def converted(x, convert=interpreter._implicit_cvt):  # Liger calls a tensor's methods on a float argument
            if isinstance(x, float):
                return tl.tensor(interpreter.TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)
            return convert(x)

        monkeypatch.setattr(interpreter, "_implicit_cvt", converted)
        monkeypatch.setattr("liger_kernel.ops.dyt.infer_device", lambda: "npu")  # whose count of cores has a default
