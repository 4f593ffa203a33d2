"""Changing functions in place, by swapping their `__code__`. Nothing here imports torch."""
