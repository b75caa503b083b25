"""Patches every language model that transformers has, and writes docs/models.md from what it finds."""

from sweep.command import app

app(prog_name="sweep")
