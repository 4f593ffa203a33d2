"""One batch of a drill, and measuring it."""

from __future__ import annotations

import collections
import contextlib
import re
import time
from pathlib import Path
from typing import Any, Sequence

import torch

from tritonsafe._drill.survey import Seen
from tritonsafe._reporting.repairs import repairs


def _repairs() -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for site in repairs():
        counts[site["op"]] += site["count"]
    return counts


def _peak_on_gpu(index: int) -> int:
    most: int = torch.cuda.max_memory_allocated(index)
    if most:  # waiting for a GPU that the job does not use would take memory there
        torch.cuda.synchronize(index)  # so an error also comes in the step that caused it
        torch.cuda.reset_peak_memory_stats(index)
    return most


def _peak() -> tuple[str, int | None]:
    """The kind of device, and the fullest one's most bytes in use since the last call."""
    # `device_count` can be from before the job set CUDA_VISIBLE_DEVICES.
    gpus = len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0
    if most := max(map(_peak_on_gpu, range(gpus)), default=0):
        return "cuda", most
    with contextlib.suppress(OSError, IndexError):
        most = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        Path("/proc/self/clear_refs").write_text("5")
        return "cpu", most
    return "cpu", None


class Row:
    """A row of the drill's table: one batch, its outcome, and the time and memory that it took."""

    def __init__(
        self, kinds: list[str], keys: Sequence[Any] = (), samples: Sequence[Seen] = ()
    ) -> None:
        self.kinds, self.keys, self.samples = kinds, list(keys), list(samples)
        #: Whether it is there only so that all ranks take as many steps.
        self.is_padding = False
        self.times_given = 0
        #: "not run", "running", "passed", "skipped", "not finite" or "failed".
        self.outcome = "not run"
        self.error: str | None = None
        #: The last error that reached the job's loop, and may have been caught there.
        self.raised: str | None = None
        self.has_run_model = self.has_run_backward = False
        self._seconds, self._device, self._bytes = 0.0, "cpu", 0
        self._rescued: collections.Counter[str] = collections.Counter()
        self._start: tuple[float, collections.Counter[str]] | None = None

    @property
    def is_over(self) -> bool:
        return self.outcome in ("passed", "skipped")

    def take_faults(self, seen: list[Seen]) -> None:
        """Copy the faults in `seen` to samples that were only noted as the job loaded them."""
        self.samples = [x._replace(faults=y.faults) for x, y in zip(self.samples, seen)]

    def resume(self) -> None:
        """Start measuring. Another batch may be loaded between this one's loading and its step."""
        _peak()
        self.outcome, self._start = "running", (time.perf_counter(), _repairs())

    def pause(self) -> None:
        if self._start:
            (start, before), self._start = self._start, None
            self._rescued += _repairs() - before
            try:
                self._device, most = _peak()
                self._bytes = max(self._bytes, most or 0)
            finally:
                self._seconds += time.perf_counter() - start

    def as_json(self) -> dict[str, Any]:
        counts = [x.sample.objects for x in self.samples if x.sample.objects is not None]
        return {
            "kinds": self.kinds,
            "samples": [x.as_json() for x in self.samples],
            "objects": sum(counts) if counts else None,
            "seconds": round(self._seconds, 4) or None,
            "peak_bytes": self._bytes or None,
            "device": self._device,
            "rescued": dict(self._rescued),
            "outcome": self.outcome,
            "error": self.error,
            "is_padding": self.is_padding,
            "has_run_model": self.has_run_model,
            "has_run_backward": self.has_run_backward,
            "raised": self.raised,
        }
