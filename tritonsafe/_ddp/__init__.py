"""Keeping the ranks of `DistributedDataParallel` in step when a batch has no objects on some.

Any other step is stock's. It has no hook on a parameter, no collective of ours, and no host sync.
"""

from tritonsafe._dispatch.switch import Switch

repairing = Switch("the repair for ranks with no objects")
