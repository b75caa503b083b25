"""What each device allows."""

import pytest
import torch

from tigon.runtime.checks import check_device_has
from tigon.runtime.device import force_limits


def test_a_dtype_that_the_device_lacks_is_named_with_what_it_has(device):
    with force_limits(fp8=torch.float8_e4m3fnuz):
        for dtype in (torch.float8_e4m3fnuz, torch.bfloat16, torch.int8):
            check_device_has("weight", dtype, device)
        with pytest.raises(TypeError, match=f"weight has dtype torch.float8_e4m3fn, which {device} lacks.*e4m3fnuz"):
            check_device_has("weight", torch.float8_e4m3fn, device)
    with force_limits(fp8=None), pytest.raises(TypeError, match="no 8-bit float"):
        check_device_has("weight", torch.float8_e4m3fn, device)
