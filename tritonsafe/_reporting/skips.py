"""What was skipped, as text. It does not import torch. docs/skipping.md has a skip's fields."""

from __future__ import annotations

from typing import Any, Dict, Sequence

from tritonsafe._reporting.images import printable
from tritonsafe._reporting.samples import Sample

Json = Dict[str, Any]

#: A list has so many skips, and a line so many samples. Reports have them all.
_LISTED, _NAMED = 20, 4


def _samples(skip: Json) -> str:
    if sample := skip["cause"] and skip["cause"]["sample"]:
        return str(Sample.from_json(sample))
    samples = [x for batch in skip["batches"] for x in batch["samples"]]
    more = [f"and {len(samples) - _NAMED:,} more"] if samples[_NAMED:] else []
    return ", ".join([*(str(Sample.from_json(x)) for x in samples[:_NAMED]), *more])


def listing(skips: Sequence[Json]) -> list[str]:
    """A line for each of the last."""
    lines = [f"  {len(skips) - _LISTED:,} earlier ones, and"] if skips[_LISTED:] else []
    for skip in skips[-_LISTED:]:
        what = _samples(skip)
        if skip["op"] == "step":
            what = f"step {skip['step']:,}" + (f", on {what}" if what else "")
        elif skip["times"] > 1:
            what += f", {skip['times']:,} times"
        reason = skip.get("detail") or skip["error"] or "not finite"
        lines.append(f"  {what}: {printable(reason):.200}")
    return lines


def summary(totals: Json) -> list[str]:
    """`totals` has the numbers of `samples` and `steps`, the `last` skips and `in_validation`."""
    counts = (f"{totals[x]:,} {x if totals[x] != 1 else x[:-1]}" for x in ("samples", "steps"))
    lines = ["TRITONSAFE_SKIP left out {} and skipped {}:".format(*counts)]
    lines += listing(totals["last"])
    if totals["in_validation"]:
        lines.append("A validation lacked some of those samples, so its metrics do too.")
    return lines
