"""Joining tensors of different sizes, padded or packed."""
