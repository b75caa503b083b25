"""A patched model compiles as one graph, which serves every length."""

import pytest
import torch
from patching.compare import assert_as_close, patched_copy, step
from tiny_models import tiny_batch, tiny_model


def assert_one_graph_trains(family, device, backend, dynamic, autocast=None, **settings):
    def batch(length, device):
        inputs = tiny_batch(2, length, device=device)
        if not dynamic:
            for x in inputs.values():
                torch._dynamo.mark_dynamic(x, 1)
        return inputs | {"use_cache": False}

    plain, double = (tiny_model(family, num_hidden_layers=1, **settings).to(to) for to in (device, torch.float64))
    torch.compiler.reset()
    compiled = torch.compile(patched_copy(plain), fullgraph=True, backend=backend, dynamic=dynamic)
    for length, stance in ((9, "default"), (24, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            actual = step(compiled, autocast, **batch(length, device))
        expected, exact = step(plain, autocast, **batch(length, device)), step(double, **batch(length, "cpu"))
        assert_as_close(actual, expected, exact, autocast or torch.float32)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        assert compiled(**batch(9, device)).logits is None


def test_traced(device):
    assert_one_graph_trains("gemma2", device, "aot_eager", dynamic=None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dynamic", "autocast"), [("llama", None, None), ("qwen3", None, torch.bfloat16), ("gemma2", True, None)]
)
def test_inductor(family, dynamic, autocast, device):
    # Inductor's lowering of SDPA guards on the alignment of a 16-bit mask, which depends on the length.
    settings = {"attn_implementation": "eager"} if autocast else {}
    assert_one_graph_trains(family, device, "inductor", dynamic, autocast, **settings)


@pytest.mark.gpu
def test_inductor_with_experts(device):
    assert_one_graph_trains("qwen3_moe", device, "inductor", None, mlp_only_layers=[], output_router_logits=False)
