"""Measures a reference once for the tests that judge several forms of an op on one case."""

import functools
from unittest import mock

from tigon.testing import cases
from tigon.testing.accuracy import Yardstick


def check_case(spec, case, dtype, device):
    """`tigon.testing.cases.check_case`. A GPU measures quickly, and has no memory to spare for old yardsticks."""
    if device.type != "cpu":
        return cases.check_case(spec, case, dtype, device)
    known = _remembered(spec.name, case.name, dtype)

    def measure_once(*args, **kwargs):
        if not known:
            known.append(Yardstick(*args, **kwargs))
        return known[0]

    with mock.patch.object(cases, "Yardstick", measure_once):
        return cases.check_case(spec, case, dtype, device)


@functools.lru_cache(16)
def _remembered(op, case, dtype):
    """A list for the yardstick of this case."""
    return []
