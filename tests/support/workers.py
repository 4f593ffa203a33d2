"""How pytest-xdist shares this machine."""

import math
import os

from tritonsafe._dispatch import host_memory

#: With more, the longest file alone decides the time.
_MOST = 6
_BYTES_EACH = 6 * 2**30


def _cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count():
    """0, which is none, unless there is room for two."""
    free = host_memory.free_bytes()  # infinite where it is not known
    fitting = min(_cores(), int(free // _BYTES_EACH) if free < math.inf else 2, _MOST)
    return fitting if fitting > 1 else 0


def threads(workers):
    """For each worker and what it starts. `workers` is what `-n` was given."""
    return max(1, _cores() // workers) if isinstance(workers, int) else 1
