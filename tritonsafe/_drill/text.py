"""The drill's result as lines for a person. They end with the cause, and what to do."""

from __future__ import annotations

from typing import Any, Iterator

from tritonsafe._drill import causes, verdict

_MOST_NAMES = 3


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _counted(rescues: dict[str, int]) -> str:
    return ", ".join(f"{op} x {count:,}" for op, count in rescues.items())


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    result = row["outcome"]
    if row["rescued"]:
        result += f"; rescued {_counted(row['rescued'])}"
    return (
        ", ".join(row["kinds"]),
        str(len(row["samples"]) or "-"),
        "-" if row["objects"] is None else f"{row['objects']:,}",
        "-" if row["seconds"] is None else f"{row['seconds']:.2f} s",
        _size(row["peak_bytes"]),
        result,
    )


def _names(row: dict[str, Any], loader: dict[str, Any]) -> Iterator[str]:
    """The names of the samples to look at, in a row that did not simply pass."""
    if not row["samples"] or (row["outcome"] in ("passed", "not run") and not row["rescued"]):
        return
    names = list(dict.fromkeys(map(causes.name_of, causes.explain(row, loader).suspects)))
    yield from names[:_MOST_NAMES]
    if more := names[_MOST_NAMES:]:
        yield f"and {len(more):,} more"


def _table(loader: dict[str, Any]) -> Iterator[str]:
    rows = loader["batches"]
    cells = [("batch", "images", "objects", "time", "peak memory", "result"), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]

    def line(kind: str, *others: str) -> str:
        numbers = map(str.rjust, others[:-1], widths[1:])
        return "  ".join(["", kind.ljust(widths[0]), *numbers, others[-1]])

    yield line(*cells[0])
    for row, own in zip(rows, cells[1:]):
        yield line(*own)
        yield from (f"      {name}" for name in _names(row, loader))


def _coverage(loader: dict[str, Any]) -> str:
    seen, total = loader["seen"], loader["samples"]
    if total is None:
        return "not ranked"
    if loader["ranked_by"] == "labels":
        return f"{seen:,} of {total:,} samples ranked from their labels"
    return f"{seen:,} of {total:,} samples read ({100 * seen // total}%)"


def _notes(result: dict[str, Any]) -> Iterator[str]:
    """What the verdict does not cover."""
    loaders = result["loaders"]
    for loader in (x for x in loaders if x["rank"] == loaders[0]["rank"]):
        phase, total, dropped = loader["phase"], loader["samples"], loader["dropped"]
        if total and loader["seen"] < total:
            yield f"{phase}: only {_coverage(loader)}. --seconds reads for longer."
        if dropped:
            counts = f"{dropped:,} of {dropped + loader['size']:,} images"
            yield f"{phase}: ultralytics has dropped {counts}. `tritonsafe scan` says why."
    if any(row["outcome"] == "skipped" for x in loaders for row in x["batches"]):
        yield "The job skipped some batches, by its own choice or after catching an error."
    validating = [x for x in loaders if x["phase"] == "validation"]
    if result["verdict"] == verdict.PASSED and not any(x["samples"] for x in validating):
        yield (
            "Validation ran only its own batches." if validating else "Validation was not reached."
        )


def lines(result: dict[str, Any]) -> Iterator[str]:
    loaders = result["loaders"]
    for loader in loaders:
        yield f"{verdict.where(loader, loaders)}: {loader['data_set']}, {_coverage(loader)}"
        yield from _table(loader)
        yield ""
    if result["rescued_in_workers"]:
        yield f"Rescued in the loaders' workers: {_counted(result['rescued_in_workers'])}"
    yield f"Verdict: {result['verdict']}"
    for line in (*_notes(result), *result["reasons"], result["advice"]):
        if line:
            yield f"  {line}"
