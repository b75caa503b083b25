"""Reads stored results back: compares two of them, or draws a folder of them as a page."""
