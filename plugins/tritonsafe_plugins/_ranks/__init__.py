"""Keeping the ranks of `DistributedDataParallel` in step when a batch skips a layer on some."""
