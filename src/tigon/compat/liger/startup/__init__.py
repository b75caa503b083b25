"""Holds only `sitecustomize.py`, since `install()` puts this folder on the PYTHONPATH of child processes."""
