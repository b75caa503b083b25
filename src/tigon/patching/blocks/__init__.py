"""Fusions that span several modules, and so change the `forward` of the module that calls them."""
