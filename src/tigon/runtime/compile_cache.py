"""Keeps `torch.compile` from reusing a backward that it traced with another version of Tigon.

Its cache on disk is keyed on the forward graph, where one of Tigon's operators is only a name. After an upgrade it
would run the old backward formula on the new kernels.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.compiler.config


@functools.cache
def source_tag() -> str:
    """A hash of the source, since an install from git changes it without a new version number."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return f"+tigon-{digest.hexdigest()[:16]}"


def tagging_the_cache(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an operator's fake, which the compiler calls while it traces, before it looks in its cache."""

    @functools.wraps(fake)
    def tagged(*args: Any, **kwargs: Any) -> Any:
        if source_tag() not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += source_tag()
        return fake(*args, **kwargs)

    return tagged
