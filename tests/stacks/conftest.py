import pytest
from stacks.trainers import own_accelerate_state


@pytest.fixture(autouse=True)
def _accelerate_state():
    with own_accelerate_state():
        yield
