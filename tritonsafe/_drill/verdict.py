"""Putting together what the job's processes saved, in all its runs, as `--json` prints it."""

from __future__ import annotations

import collections
import errno
import json
import os
import signal
from typing import Any, Iterator, NamedTuple

from tritonsafe._drill import causes, overlay

VERSION = 1

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"

OVER = "passed", "skipped"
BAD = "failed", "not finite"

#: What the processes save only for the drill's own use.
_PRIVATE = "key", "is_reading", "is_padding", "has_run_model", "has_run_backward", "raised"

_MOST_PATHS = 3


class Run(NamedTuple):
    """The job, from its start to its end."""

    processes: list[dict[str, Any]]
    #: Its exit status, or None if the drill stopped it.
    status: int | None
    #: Why it was given up on, if it was.
    stall: str | None
    #: The files that the sandbox did not let it change.
    refused: list[str]
    rescued_in_workers: collections.Counter[str]


def _ending(status: int) -> str:
    if status >= 0:
        return f"the job exited with status {status}"
    if -status == signal.SIGKILL:
        return "the job was killed by signal 9, as when the system runs out of memory"
    return f"the job was killed by signal {-status}"


def _with_final_outcome(row: dict[str, Any], phase: str, run: Run) -> dict[str, Any]:
    """The outcome of the row in which a job ended with no traceback."""
    if row["outcome"] != "running":
        return row
    is_explained = any(x["has_failed"] or x["error"] for x in run.processes)
    is_training = phase == "training"
    raised = None if row["has_run_backward"] else row["raised"]
    if run.status and not is_explained:
        return {**row, "outcome": "failed", "error": raised or _ending(run.status)}
    if run.status == 0 and raised and is_training:  # it has caught the error, and given up
        return {**row, "outcome": "failed", "error": raised}
    if (
        run.status == 0
        and not raised
        and row["has_run_backward" if is_training else "has_run_model"]
    ):
        return {**row, "outcome": "passed"}
    return {**row, "outcome": "unfinished"}


def _merged(before: dict[str, Any], loader: dict[str, Any]) -> dict[str, Any]:
    """Of the rows that passed, each is kept only if it is the first of some kind."""
    if before["samples"] is None and not _has_failed(before):
        return loader
    if loader["samples"] is None:  # the job has ended before this one's batches were chosen
        rows = [*before["batches"], *(x for x in loader["batches"] if x["outcome"] in BAD)]
        return {**before, "is_reading": loader["is_reading"], "batches": rows}
    rows = [x for x in before["batches"] if x["outcome"] in OVER + BAD]
    tried = {kind for row in rows for kind in row["kinds"]}
    rows += [x for x in loader["batches"] if x["outcome"] not in OVER or {*x["kinds"]} - tried]
    return {**loader, "batches": rows}


def loaders_of(runs: list[Run]) -> list[dict[str, Any]]:
    """A loader of a later epoch or run goes on where the one before it left off."""
    merged: dict[tuple[int, str], dict[str, Any]] = {}
    for run in runs:
        for saved in (x for process in run.processes for x in process["loaders"]):
            rows = [_with_final_outcome(row, saved["phase"], run) for row in saved["batches"]]
            rows = [x for x in rows if x["outcome"] in BAD or not x["is_padding"]]
            loader, key = {**saved, "batches": rows}, (saved["rank"], saved["key"])
            merged[key] = _merged(merged[key], loader) if key in merged else loader
    return sorted(merged.values(), key=lambda x: (x["rank"], x["phase"]))


def _tried(runs: list[Run]) -> set[tuple[int, str, str]]:
    rows = ((x, row) for x in loaders_of(runs) for row in x["batches"] if row["outcome"] in OVER)
    return {(x["rank"], x["key"], kind) for x, row in rows for kind in row["kinds"]}


def _has_failed(loader: dict[str, Any]) -> bool:
    return any(row["outcome"] in BAD for row in loader["batches"])


def _is_unfinished(loader: dict[str, Any]) -> bool:
    return any(row["outcome"] not in OVER and not row["is_padding"] for row in loader["batches"])


def is_through(processes: list[dict[str, Any]]) -> bool:
    """Whether the job has shown all that it can. Some ranks may be waiting for another."""
    if not any(x["is_done"] for x in processes):
        return False
    if any(x["is_done"] and x["has_failed"] for x in processes):
        return True
    others = [x for x in processes if not x["is_done"]]
    latest = (y for x in others for y in {z["key"]: z for z in x["loaders"]}.values())
    is_busy = any(x["is_reading"] or x["samples"] is None or _is_unfinished(x) for x in latest)
    return not is_busy and not any(x["error"] for x in others)


def needs_another(runs: list[Run]) -> bool:
    """Whether the job has ended well with batches left, and is getting through them."""
    last, loaders = runs[-1], loaders_of(runs)
    if last.status or last.stall or last.refused or next(_failures(last, loaders), None):
        return False
    return any(map(_is_unfinished, loaders)) and _tried(runs) > _tried(runs[:-1])


def where(loader: dict[str, Any], among: list[dict[str, Any]]) -> str:
    is_shared = any(x["rank"] for x in among)
    return f"{loader['phase']} on rank {loader['rank']}" if is_shared else str(loader["phase"])


def _last_error(run: Run) -> str:
    return next((x["error"] for x in run.processes if x["error"]), _ending(run.status or 0))


def _failures(run: Run, loaders: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each failure, with what to do about it."""
    bad = [(x, row) for x in loaders for row in x["batches"] if row["outcome"] in BAD]
    for loader, row in bad:
        reason = f"{where(loader, loaders)}, {' and '.join(row['kinds'])}: {row['error']}"
        yield reason, causes.explain(row, loader).advice
    if run.status and not bad:
        if any(x["is_reading"] for x in loaders):
            yield f"while its samples were being read: {_last_error(run)}", causes.SEE_THE_LOG
        elif not any(x["has_changed_a_pass"] for x in run.processes):
            yield f"outside any batch: {_last_error(run)}", causes.SEE_THE_LOG


def _reasons_for_doubt(run: Run, loaders: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Why the drill is inconclusive, each with what to do. What matters most comes first."""
    by_hand = "Check the labels with `tritonsafe scan`, and run the job itself."
    if run.stall:
        yield run.stall, "If the job is only slow, raise --timeout."
        return
    yield from ((x["problem"], by_hand) for x in run.processes if x["problem"])
    if run.status and not is_through(run.processes):
        reason = f"after the drill had changed a pass, which may be the cause: {_last_error(run)}"
        yield reason, "See whether the job has that error without the drill."
    if not any(x["phase"] == "training" for x in loaders):
        advice = "Give the command that trains, with steps left to take."
        yield "no training step was seen on a batch from a DataLoader", advice
    for loader in loaders:
        phase, longer = loader["phase"], "Let the job take more steps. The drill stops it."
        if loader["problem"]:
            yield f"the {phase} loader cannot be steered: {loader['problem']}", by_hand
        elif _is_unfinished(loader):
            yield f"the job did not get through all the {phase} batches", longer
        elif loader["samples"] is None and phase == "training":
            yield "the job ended after its first training batch", longer


def _sandbox_problems(run: Run) -> list[str]:
    """How the job met the drill's sandbox. After that it was no longer the real job."""
    reasons = [f"the drill did not let the job change {x}" for x in run.refused[:_MOST_PATHS]]
    if more := run.refused[_MOST_PATHS:]:
        reasons[-1] += f", and {len(more):,} more"
    if any(os.strerror(errno.EINTR) in (x["error"] or "") for x in run.processes):
        reasons.append("a signal interrupted native code while the sandbox checked its call")
    hidden = (x["hidden"] for x in run.processes if x["hidden"])
    return reasons + [f"only the job's Python could see its changes to {x}" for x in hidden]


def _public(part: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in part.items() if name not in _PRIVATE}


def judge(command: list[str], runs: list[Run]) -> dict[str, Any]:
    last, loaders = runs[-1], loaders_of(runs)
    failures = dict(_failures(last, loaders))
    found = failures or dict(_reasons_for_doubt(last, loaders))
    verdict = FAILED if failures else INCONCLUSIVE if found else PASSED
    reasons, advice = list(found), next(iter(found.values()), None)
    if met := _sandbox_problems(last):
        verdict, reasons = INCONCLUSIVE, [*failures, *met]
        advice = "Have the job write under TMPDIR, or drill it in a copy with --real-writes."
    result = {
        "version": VERSION,
        "command": command,
        "verdict": verdict,
        "reasons": reasons,
        "advice": advice,
        "refused": last.refused,
        "loaders": [{**_public(x), "batches": [*map(_public, x["batches"])]} for x in loaders],
        "rescued_in_workers": sum((x.rescued_in_workers for x in runs), collections.Counter()),
    }
    plain: dict[str, Any] = json.loads(overlay.without_scratch(json.dumps(result)))
    return plain
