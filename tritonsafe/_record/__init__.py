"""The run's record: a small file that says what a process is doing, and outlives it.

The process overwrites it in place as it goes, and `tritonsafe why` reads it. So it serves every way
of ending, and needs no thread. Nothing in this package imports torch.
"""
