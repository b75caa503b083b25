"""The examples on the page about losses run, in order."""

import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "losses.md"


def test_examples_run_and_train_the_head(device):
    setup, *examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    names = {}
    with device, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        exec(setup, names)
        for example in examples:
            names["head"].grad = None
            exec(example, names)
            assert names["head"].grad.isfinite().all() and names["head"].grad.any(), example
