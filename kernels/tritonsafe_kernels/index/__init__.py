"""Indexing with tensors from any device, checked against the bounds."""
