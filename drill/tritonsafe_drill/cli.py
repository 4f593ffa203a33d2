"""`tritonsafe drill`: starting the job, waiting for it, and stopping it."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, Iterator

from tritonsafe import _boot
from tritonsafe._cli import run
from tritonsafe_drill import frameworks, verdict
from tritonsafe_scan import console

_USAGE = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]..."

_STATUSES = {verdict.PASSED: 0, verdict.FAILED: 1, verdict.INCONCLUSIVE: 3}
_INTERRUPTED = 130

#: How long the other processes have once one has failed, so that its traceback is printed whole.
_GRACE = 15


def _seconds(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {word!r}")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage, add = _USAGE, parser.add_argument
    add("--json", action="store_true", help="print JSON, which names every sample of each batch")
    add(
        "--seconds",
        type=_seconds,
        default=25,
        metavar="N",
        help="how long to read a data set whose labels are not known (default: 25)",
    )
    add(
        "--timeout",
        type=_seconds,
        default=900,
        metavar="N",
        help="give up after so many seconds with no progress (default: 900)",
    )
    options, words = run.parse(parser, argv, ("--seconds", "--timeout"))
    if os.name != "posix":
        parser.error("a drill needs Linux or macOS; on Windows, use WSL")
    is_ours = words[0] == "-m" or run.is_script(words[0])
    command = (
        [sys.executable, *words] if is_ours else [run.find_command(parser, words[0]), *words[1:]]
    )
    try:
        with tempfile.TemporaryDirectory(prefix="drill-") as scratch, _lock(Path(scratch)) as lock:
            _prepare(Path(scratch), options.seconds)
            if problem := run.why_not_started(command[0], command[1:], "tritonsafe_drill.job"):
                parser.error(f"the job would run for real, because {problem}")
            status, stall = _run(command, Path(scratch), lock, options.timeout + options.seconds)
            found = _processes(Path(scratch))
            result = verdict.judge(
                words, list(found.values()), status, stall, _in_workers(Path(scratch), found)
            )
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        parser.exit(2, f"{parser.prog}: error: cannot run {words[0]!r}: {error}\n")
    if options.json:
        print(json.dumps(result, indent=1))
    else:
        console.write(verdict.lines(result), sys.stdout)
    return _STATUSES[result["verdict"]]


@contextlib.contextmanager
def _lock(scratch: Path) -> Iterator[IO[str]]:
    """Each Python of the job ends when this file is closed."""
    import fcntl

    from tritonsafe_drill.job import COMMAND, MEMBERS

    with open(scratch / MEMBERS, "w") as members, open(scratch / COMMAND, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield lock
        finally:
            lock.close()
            for _ in range(100):  # until they have all gone, so that none writes to the folder
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)


def _prepare(scratch: Path, seconds: float) -> None:
    (scratch / "tmp").mkdir()
    (scratch / "options.json").write_text(json.dumps({"seconds": seconds}))
    os.environ.update(frameworks.ENVIRONMENT, TMPDIR=str(scratch / "tmp"))
    os.environ.update(TRITONSAFE_REPORT=str(scratch / "report"), PYTHONUNBUFFERED="1")
    os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{scratch}/mlflow.db")
    os.environ[_boot.DRILL] = str(scratch)


def _processes(scratch: Path) -> dict[int, dict[str, Any]]:
    """By pid."""
    files = sorted(scratch.glob("process-*.json"))
    return {int(x.stem.partition("-")[2]): json.loads(x.read_bytes()) for x in files}


def _in_workers(scratch: Path, processes: dict[int, Any]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for file in scratch.glob("report/repairs-*.jsonl"):
        for line in map(json.loads, file.read_bytes().splitlines()):
            if line["pid"] not in processes and line["kind"] != "warning":
                counts[line["op"]] += line["count"]
    return dict(counts)


def _run(
    command: list[str], scratch: Path, lock: IO[str], timeout: float
) -> tuple[int | None, str | None]:
    """The job's exit status if it ended by itself, and why it was given up on if it was."""
    job = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    last, changed = {}, time.monotonic()  # type: ignore[var-annotated]
    try:
        while job.poll() is None:
            time.sleep(0.1)
            if (found := _processes(scratch)) != last:
                last, changed = found, time.monotonic()
            states = [x for x in found.values() if x["loaders"] or x["problem"] or x["error"]]
            rows = (row for x in states for loader in x["loaders"] for row in loader["batches"])
            if any(row["outcome"] == "not finite" for row in rows):
                return None, None
            if states and all(x["is_done"] for x in states):
                return None, None
            if time.monotonic() - changed > _GRACE and any(x["error"] for x in states):
                return 1, None
            if time.monotonic() - changed > timeout:
                return None, f"the job made no progress for {timeout:g} s, so it may hang"
        return job.returncode, None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, signal.SIGKILL)
        lock.close()
        job.wait()
        signal.signal(signal.SIGTERM, previous)
