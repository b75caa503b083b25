import types

import pytest

from tigon.ops.divergence import scores_kernel
from tigon.ops.linear_loss import logits_kernel, matmuls
from tigon.runtime.matmuls import multiply


@pytest.fixture
def counted(monkeypatch):
    """What the linear loss's schedules do: the multiplications of all matmuls, and the tokens of each projection."""
    seen, compute_logits = types.SimpleNamespace(work=0, tokens=[]), logits_kernel.compute_logits

    def counted_logits(problem, running, classes, *args, **kwargs):
        if running.counter is None or running.counter.count >= running.counter.least:  # else the kernel does nothing
            seen.tokens.append(len(problem.hidden))
            seen.work += problem.hidden.numel() * (classes.stop - classes.start)
        return compute_logits(problem, running, classes, *args, **kwargs)

    def counted_scores(hidden, weight, *args):
        seen.tokens.append(len(hidden))
        seen.work += hidden.numel() * len(weight)
        return write_scores(hidden, weight, *args)

    def counted_multiply(left, right, *args, **kwargs):
        seen.work += left.numel() * right.shape[1]
        multiply(left, right, *args, **kwargs)

    write_scores = scores_kernel.write_scores
    monkeypatch.setattr(logits_kernel, "compute_logits", counted_logits)
    monkeypatch.setattr(scores_kernel, "write_scores", counted_scores)
    monkeypatch.setattr(matmuls, "multiply", counted_multiply)
    monkeypatch.setattr(matmuls, "_body", lambda tile: 0)  # a few last classes' matmul would count its padding
    return seen
