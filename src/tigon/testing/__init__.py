"""Checks any kernel against its definition in PyTorch, with no tolerance to choose."""

from tigon.testing.accuracy import assert_accurate

__all__ = ["assert_accurate"]
