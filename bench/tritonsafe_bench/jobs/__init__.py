"""Whole jobs: an epoch and its validation, stock and ours, each in a fresh process."""
