"""`tigon demo`: fine-tunes one model twice, plain and patched, and compares the two runs."""


class DemoError(Exception):
    """A problem that the user can fix, worded for them."""
