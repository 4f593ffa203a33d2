"""Running calls side by side, each in a process of its own that prints nothing.

On Linux the processes are forked, so that torch is imported once and not by each. A forked process
cannot use CUDA once its parent has so much as asked for a GPU, so the caller asks afterwards.
"""

from __future__ import annotations

import contextlib
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

import torch

_TIMEOUT_SECONDS = 300

#: Each holds a whole framework in memory, and a login node has many cores but little of that.
_MOST_AT_ONCE = 4


class Outcome(NamedTuple):
    value: Any = None
    #: Why there is no value.
    problem: str | None = None


def call_each(calls: Mapping[Any, Callable[[], Any]]) -> dict[Any, Outcome]:
    """They start in the order given. Each must be picklable, and return what JSON can hold."""
    waiting, outcomes = list(calls), {}
    running: dict[Any, _Child] = {}
    gc.freeze()  # or a child's collections would search, and so copy, all of torch's objects
    with contextlib.ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < min(_cores(), _MOST_AT_ONCE):
                key = waiting.pop(0)
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                running[key] = _Child(calls[key], Path(folder, "value.json"))
                stack.callback(running[key].stop)
            multiprocessing.connection.wait([x.process.sentinel for x in running.values()], 1)
            for key, child in list(running.items()):
                if outcome := child.outcome():
                    outcomes[key] = outcome
                    running.pop(key).stop()
    return outcomes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _start_method() -> str:
    return "fork" if sys.platform == "linux" and not torch.cuda.is_initialized() else "spawn"


class _Child:
    def __init__(self, call: Callable[[], Any], output: Path) -> None:
        context: Any = multiprocessing.get_context(_start_method())
        self.output, self.deadline = output, time.monotonic() + _TIMEOUT_SECONDS
        self.process = context.Process(target=_main, args=(call, output))
        self.process.start()

    def outcome(self) -> Outcome | None:
        """None while it may still finish."""
        code = self.process.exitcode
        if code is None:
            is_late = time.monotonic() > self.deadline
            return Outcome(problem=f"it took over {_TIMEOUT_SECONDS} s") if is_late else None
        if code == 0 and self.output.exists():
            return Outcome(json.loads(self.output.read_text(encoding="utf-8")))
        how = f"signal {-code}" if code < 0 else f"exit status {code}"
        return Outcome(problem=f"the process ended with {how}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _main(call: Callable[[], Any], output: Path) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    tempfile.tempdir = str(output.parent)  # a forked process runs no exit handler to clear up
    gc.disable()  # an import's objects all stay, so looking for garbage among them is wasted
    output.write_text(json.dumps(call()), encoding="utf-8")
