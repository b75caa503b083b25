"""Liger Kernel's import paths, names and signatures, over Tigon's ops."""
