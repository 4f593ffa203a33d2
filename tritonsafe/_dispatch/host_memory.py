"""How much of the host's memory is free. Asking for more can get the process killed."""

from __future__ import annotations

import functools
import math
import re
import sys
import time
from pathlib import Path
from typing import Iterator

from tritonsafe_kernels.errors import ignoring, reraise_interruption

#: For less than this, a reading of up to a second ago will do.
_MODEST = 2**28

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

#: A control group's limit, its use, and the file cache that counts as use: versions 2 and 1.
_VERSION_2 = "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"


def is_free(size: float) -> bool:
    """A reading takes a millisecond, so a small call goes by a recent one if that was ample."""
    if size < _MODEST and size < _free_in_second(int(time.monotonic())) / 2:
        return True
    return size < free_bytes()


@functools.lru_cache(maxsize=1)
def _free_in_second(_: int) -> float:
    return free_bytes()


def free_bytes() -> float:
    """Infinite on systems other than Linux, where it is not known."""
    try:
        machine = _total(_PROC / "meminfo", r"^(?:MemAvailable|SwapFree): *(\d+)") * 1024
        return min([machine or math.inf, *_free_in_control_groups()])
    except OSError as error:
        reraise_interruption(error)
        return math.inf


def free_address_space() -> float:
    """What `ulimit -v` and `ulimit -d` leave. Past it an allocation raises, so trying is safe."""
    if sys.platform != "linux":
        return math.inf
    import resource

    free = math.inf
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with ignoring(OSError):
                used = _total(_PROC / "self" / "status", rf"^{field}:\s*(\d+)") * 1024
                free = min(free, most - used)
    return free


def _total(file: Path, pattern: str) -> int:
    return sum(map(int, re.findall(pattern, file.read_text(), re.M)))


def _free_in_control_groups() -> Iterator[int]:
    """Containers and cluster jobs have a limit on the process's group, or on one above it."""
    groups = _PROC / "self" / "cgroup"
    text = groups.read_text() if groups.exists() else ""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", text, re.M):
        limit, use, cache = _VERSION_1 if controller else _VERSION_2
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUPS / controller / group
            with ignoring(OSError, ValueError):  # it is not mounted, or says "max"
                most, used = (int((folder / name).read_text()) for name in (limit, use))
                yield most - used + _total(folder / "memory.stat", cache)
