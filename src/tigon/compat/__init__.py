"""Other libraries' interfaces, as thin adapters. None imports its library before it is used."""

from tigon.compat import trl

__all__ = ["trl"]
