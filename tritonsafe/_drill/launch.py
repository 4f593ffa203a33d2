"""Running the job once: starting it, waiting for it, and leaving nothing of it behind."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator

from tritonsafe import _boot
from tritonsafe._cli.run import why_not_started
from tritonsafe._drill import frameworks, kernel, scratch
from tritonsafe._drill.sandbox import Sandbox
from tritonsafe._drill.verdict import OVER, Run, is_through

#: How long the other processes have once one has failed, so that its traceback is printed whole.
_GRACE = 15

#: Loaders make sockets under TMPDIR, and a socket's path has room for 107 bytes.
_LONGEST_TMPDIR = 60

_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


class NotStarted(Exception):
    """The job's Python does not load tritonsafe."""


@contextlib.contextmanager
def _on_endings(handler: Any) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    heeded = [x for x in _ENDINGS if signal.getsignal(x) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def run(command: list[str], options: scratch.Options, timeout: float) -> Run:
    """Raises KeyboardInterrupt for any signal that asks the command to end."""
    with _on_endings(lambda *_: None), contextlib.ExitStack() as cleanup:
        folder = os.path.realpath(tempfile.mkdtemp(prefix="drill-"))
        cleanup.callback(scratch.remove, folder)
        # A Python of the job ends when this is closed, even if the command is killed.
        fcntl.flock(cleanup.enter_context(Path(folder, scratch.LOCK).open("w")), fcntl.LOCK_EX)
        _prepare(folder, options)
        if not options.real_writes and len(os.fsencode(folder)) > _LONGEST_TMPDIR:
            cleanup.enter_context(_short_tmpdir())
        if problem := why_not_started(command[0], command[1:], "tritonsafe._drill.job"):
            raise NotStarted(problem)
        sandbox = None if options.real_writes else Sandbox(folder)
        if sandbox:
            cleanup.callback(sandbox.clean_up)
        if sys.platform == "linux":
            kernel.adopt_orphans()
        start: Any = sandbox.start if sandbox else subprocess.Popen
        job = start(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
        try:
            with _on_endings(signal.default_int_handler):
                status, stall = _wait(job, folder, timeout + options.seconds)
        finally:
            _kill(job)
        states = scratch.load_states(folder)
        has_died_early = bool(status) and not any(x["loaders"] for x in states.values())
        refused = sandbox.refused(has_died_early) if sandbox else []
        return Run(list(states.values()), status, stall, refused, _in_workers(folder, states))


def _prepare(folder: str, options: scratch.Options) -> None:
    scratch.save_options(folder, options)
    os.environ.update(frameworks.environment(folder, options.real_writes))
    os.environ.update(TRITONSAFE_REPORT=f"{folder}/report", PYTHONUNBUFFERED="1")
    os.environ[_boot.DRILL] = folder


@contextlib.contextmanager
def _short_tmpdir() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="drill-", dir="/tmp") as short:
        os.symlink(os.environ["TMPDIR"], f"{short}/tmp")
        os.environ["TMPDIR"] = f"{short}/tmp"
        yield


def _progress(states: list[dict[str, Any]]) -> object:
    """A job may run its own batches for ever, so only the drill's count."""
    loaders = [y for x in states for y in x["loaders"] if y["samples"] or y["is_reading"]]
    rows = [(x["key"], *row["kinds"], row["outcome"]) for x in loaders for row in x["batches"]]
    return {row for row in rows if row[-1] in OVER}, [x["error"] for x in states]


def _wait(
    job: subprocess.Popen[bytes], folder: str, timeout: float
) -> tuple[int | None, str | None]:
    """The job's exit status if it ended by itself, and why it was given up on if it was."""
    last, changed = None, time.monotonic()
    while job.poll() is None:
        time.sleep(0.1)
        states = list(scratch.load_states(folder).values())
        if (progress := _progress(states)) != last:
            last, changed = progress, time.monotonic()
        if is_through(states):
            return None, None
        if time.monotonic() - changed > _GRACE and any(x["error"] for x in states):
            return 1, None
        if time.monotonic() - changed > timeout:
            return None, f"the job made no progress for {timeout:g} s, so it may hang"
    return job.returncode, None


def _children() -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(path.parent.name)


def _kill(job: subprocess.Popen[bytes]) -> None:
    """A launcher may put its ranks in groups of their own. They come to us as orphans."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    with contextlib.suppress(PermissionError):  # with no sandbox, one may have run sudo
        while orphans := list(_children()):
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
            for pid in orphans:
                os.waitpid(pid, 0)


def _in_workers(folder: str, states: dict[int, Any]) -> collections.Counter[str]:
    """How often each op was repaired in the processes that take no steps."""
    counts: collections.Counter[str] = collections.Counter()
    for file in Path(folder).glob("report/repairs-*.jsonl"):
        for line in map(json.loads, file.read_bytes().splitlines()):
            if line["pid"] not in states and line["kind"] != "warning":
                counts[line["op"]] += line["count"]
    return counts
