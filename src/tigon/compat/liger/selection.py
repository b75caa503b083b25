"""Liger's choice between its implementations of an op. Tigon has one, so a choice is only remembered."""

__all__ = [
    "apply_liger_triton_cache_manager",
    "available_backends",
    "available_impls",
    "get_backend",
    "get_impl",
    "set_backend",
    "set_impl",
]

_chosen: str | None = None


def available_impls(op_name: str, device: object = None) -> list[str]:
    return ["tigon"]


def get_impl() -> str | None:
    return _chosen


def set_impl(name: str | None) -> None:
    global _chosen
    _chosen = name


def apply_liger_triton_cache_manager() -> None:
    """Nothing is left to do: every Triton that Tigon runs on writes its cache atomically."""


available_backends, get_backend, set_backend = available_impls, get_impl, set_impl
