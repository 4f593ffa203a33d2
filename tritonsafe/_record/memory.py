"""The trend of a process's memory. It is known only on Linux."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from time import time
from typing import Any, NamedTuple

from tritonsafe._dispatch import host_memory
from tritonsafe_kernels.errors import ignoring

_MOST_POINTS = 48

#: Readings are a hundredth of the run so far apart, within these bounds in seconds.
_SHORTEST_GAP, _LONGEST_GAP = 0.25, 30


class Point(NamedTuple):
    time: float
    step: int
    epoch: int
    own_bytes: int
    workers_bytes: int

    @property
    def total(self) -> int:
        return self.own_bytes + self.workers_bytes


def _sum_of(file: str, fields: str) -> int | None:
    with ignoring(OSError):
        found = re.findall(rf"^(?:{fields})[:\s]+(\d+)", Path(file).read_text("latin-1"), re.M)
        return sum(map(int, found)) if found else None
    return None


def private_bytes() -> int:
    """What a worker holds beyond the pages that it shares with its parent. It takes milliseconds.

    Its resident size would not show the commonest leak, in which it copies those pages one by one.
    """
    return (_sum_of("/proc/self/smaps_rollup", "Private_Dirty|SwapPss") or 0) * 1024


def kills() -> int | None:
    """How many processes the system has killed for lack of memory, since it started."""
    return _sum_of("/proc/vmstat", "oom_kill")


def boot_id() -> str | None:
    """It is the same in all of one machine's containers, until that restarts."""
    with ignoring(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def process_start() -> float:
    with ignoring(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return (
            time()
            - float(Path("/proc/uptime").read_text().split()[0])
            + ticks / os.sysconf("SC_CLK_TCK")
        )
    return time()


class Trend:
    """Readings that span the whole run, however long it is."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._start = time()
        #: When the next reading is due.
        self.due = 0.0

    def read(self, step: int, epoch: int, workers_bytes: int) -> dict[str, Any]:
        """Take a reading, and return what the record keeps."""
        now, points = time(), self._points
        self.due = now + min(max((now - self._start) / 100, _SHORTEST_GAP), _LONGEST_GAP)
        if own := _sum_of("/proc/self/status", "RssAnon|RssShmem|VmSwap"):
            points.append(Point(round(now, 1), step, epoch, own * 1024, workers_bytes))
        if len(points) > _MOST_POINTS:
            inner = range(1, len(points) - 1)
            del points[min(inner, key=lambda x: points[x + 1].time - points[x - 1].time)]
        free = host_memory.free_bytes()
        return {"points": points, "free": free if math.isfinite(free) else None, "kills": kills()}
