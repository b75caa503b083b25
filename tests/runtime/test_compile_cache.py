"""`torch.compile`'s cache on disk does not outlive a change to Tigon."""

import torch
from torch._dynamo.utils import counters

import tigon
from tigon.runtime import compile_cache
from tigon.testing.memory import poisoned_allocations


def test_a_changed_source_is_traced_again(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def cache_hits(tag):
        """In what stands for a new process."""
        torch.compiler.reset()
        counters.clear()
        monkeypatch.setattr(compile_cache, "source_tag", lambda: tag)
        with torch.compiler.config.patch(cache_key_tag="the user's"):
            x = torch.ones(2, 8, device=device, requires_grad=True)
            torch.compile(tigon.softmax, fullgraph=True)(x).backward(x.detach())
            assert torch.compiler.config.cache_key_tag.startswith("the user's")
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [cache_hits(tag) for tag in ("+old", "+old", "+new")] == [0, 1, 0]


def test_compiling_with_poisoned_allocations_leaves_inductors_settings():
    """They are part of the cache's key."""
    with poisoned_allocations():
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert not torch._inductor.config.deterministic
