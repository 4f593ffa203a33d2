"""Putting the processes' records together, as JSON and as text."""

from __future__ import annotations

import signal
from typing import Any, Iterator

VERSION = 1

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"

_BAD = "failed", "not finite"


def _ending(status: int) -> str:
    if status >= 0:
        return f"the job exited with status {status}"
    cause = ", as when the system runs out of memory" * (-status == signal.SIGKILL)
    return f"the job was killed by signal {-status}{cause}"


def _where(loader: dict[str, Any], is_shared: bool) -> str:
    return f"{loader['phase']}" + f" on rank {loader['rank']}" * is_shared


def _failures(
    processes: list[dict[str, Any]], loaders: list[dict[str, Any]], status: int | None
) -> Iterator[str]:
    rows = [(x, row) for x in loaders for row in x["batches"]]
    if status and not any(row["outcome"] in _BAD for _, row in rows):
        errors = [x["error"] for x in processes if x["error"]]
        running = [row for _, row in rows if row["outcome"] == "running" and not errors]
        for row in running:  # the job has left no traceback
            row.update(outcome="failed", error=_ending(status))
        if any(x["is_reading"] for x in loaders):
            yield f"while its samples were being read: {next(iter(errors), _ending(status))}"
        elif not (running or any(x["has_cut"] for x in processes)):
            yield f"outside any batch: {next(iter(errors), _ending(status))}"
    for loader, row in rows:
        if row["outcome"] in _BAD:
            kinds = " and ".join(row["kinds"])
            yield f"{_where(loader, len(processes) > 1)}, {kinds}: {row['error']}"


def _doubts(
    processes: list[dict[str, Any]], loaders: list[dict[str, Any]], status: int | None
) -> Iterator[str]:
    yield from (x["problem"] for x in processes if x["problem"])
    if status and not all(x["is_done"] for x in processes):
        error = next((x["error"] for x in processes if x["error"]), _ending(status))
        yield f"after the drill had cut a pass short, which may be the cause: {error}"
    if not any(x["phase"] == "training" for x in loaders):
        yield "no training step was seen on a batch from a DataLoader"
    for loader in loaders:
        if loader["problem"]:
            yield f"the {loader['phase']} loader cannot be steered: {loader['problem']}"
        if any(row["outcome"] not in ("passed", "skipped") for row in loader["batches"]):
            yield f"the job did not get through all the {loader['phase']} batches"
        elif loader["samples"] is None and not loader["problem"]:
            yield f"the job ended after its first {loader['phase']} batch"


def judge(
    command: list[str],
    processes: list[dict[str, Any]],
    status: int | None,
    stall: str | None,
    rescues: dict[str, int],
) -> dict[str, Any]:
    """`status` is the job's, or None if the drill stopped it."""
    processes = sorted(processes, key=lambda x: x["rank"])
    loaders = [{"rank": x["rank"], **loader} for x in processes for loader in x["loaders"]]
    rows = [row for loader in loaders for row in loader["batches"]]
    for row in rows:
        if row.pop("has_run_model") and row["outcome"] == "running" and status == 0:
            row["outcome"] = "passed"
    failures = list(_failures(processes, loaders, status))
    doubts = [*filter(None, [stall]), *_doubts(processes, loaders, status)]
    for loader in loaders:
        del loader["is_reading"]
    for row in rows:
        row["outcome"] = "unfinished" if row["outcome"] == "running" else row["outcome"]
    return {
        "version": VERSION,
        "command": command,
        "verdict": FAILED if failures else INCONCLUSIVE if doubts else PASSED,
        "reasons": list(dict.fromkeys(failures or doubts)),
        "loaders": loaders,
        "rescued_in_workers": rescues,
    }


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _counted(rescues: dict[str, int]) -> str:
    return ", ".join(f"{op} x {count:,}" for op, count in rescues.items())


def _names(samples: list[dict[str, Any]]) -> list[str]:
    named = (" ".join(filter(None, (f"[{x['index']}]", x["name"]))) for x in samples)
    return list(dict.fromkeys(named))


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    cells = [("batch", "images", "objects", "time", "peak memory", "result")]
    for row in rows:
        rescued = f"; rescued {_counted(row['rescued'])}" * bool(row["rescued"])
        cells.append(
            (
                ", ".join(row["kinds"]),
                str(len(row["samples"]) or "-"),
                "-" if row["objects"] is None else f"{row['objects']:,}",
                "-" if row["seconds"] is None else f"{row['seconds']:.2f} s",
                _size(row["peak_bytes"]),
                (row["error"] or row["outcome"]) + rescued,
            )
        )
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row, (kind, *numbers, result) in zip([None, *rows], cells):  # type: ignore[assignment]
        aligned = (text.rjust(width) for text, width in zip(numbers, widths[1:]))
        yield "  ".join(["", kind.ljust(widths[0]), *aligned, result])
        if (
            row
            and row["samples"]
            and (row["outcome"] not in ("passed", "not run") or row["rescued"])
        ):
            names = _names(row["samples"])
            yield f"      {', '.join(names[:8])}" + f" and {len(names) - 8} more" * (len(names) > 8)


def _coverage(loader: dict[str, Any]) -> str:
    seen, total = loader["seen"], loader["samples"]
    if total is None:
        return "not ranked"
    if loader["ranked_by"] == "labels":
        return f"all {total:,} samples ranked from their labels"
    return f"{seen:,} of {total:,} samples read ({100 * seen // total}%)"


def lines(result: dict[str, Any]) -> Iterator[str]:
    loaders = result["loaders"]
    is_shared = len({x["rank"] for x in loaders}) > 1
    for loader in loaders:
        yield f"{_where(loader, is_shared)}: {loader['data_set']}, {_coverage(loader)}"
        yield from _table(loader["batches"])
        yield ""
    if result["rescued_in_workers"]:
        yield f"Rescued in the loaders' workers: {_counted(result['rescued_in_workers'])}"
    yield f"Verdict: {result['verdict']}"
    yield from (f"  {reason}" for reason in result["reasons"])
    partial = [x for x in loaders if x["samples"] and x["seen"] < x["samples"]]
    for text in dict.fromkeys(f"  {x['phase']}: only {_coverage(x)}" for x in partial[:2]):
        yield f"{text}. --seconds reads for longer."
    if any(row["outcome"] == "skipped" for x in loaders for row in x["batches"]):
        yield "  The job skipped some batches, by its own choice or after catching an error."
    if result["verdict"] == PASSED and all(x["phase"] == "training" for x in loaders):
        yield "  Validation was not reached."
