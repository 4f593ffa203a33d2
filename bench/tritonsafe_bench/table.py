"""Results as text."""

from __future__ import annotations

from typing import Any, Iterator

from tritonsafe_bench.contest import OURS

HEADER = f"  {'':<22}{'median':>10}{'spread':>8}{'vs ours':>9}{'peak':>11}{'of copy':>9}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def heading(results: dict[str, Any]) -> str:
    hardware = results["hardware"]
    where = (
        hardware["gpu"]
        or f"CPU paths only (no kernel runs): {hardware['cpu']}, {hardware['threads']} threads"
    )
    return f"{where}; torch {results['versions']['torch']}"


def lines(entry: dict[str, Any]) -> Iterator[str]:
    yield f"{entry['op']}: {entry['case']}"
    if "skipped" in entry:
        yield f"  skipped: {entry['skipped']}"
    ours = next((row.get("median_s") for row in entry["contenders"] if row["name"] == OURS), None)
    for row in entry["contenders"]:
        if "median_s" not in row:
            yield f"  {row['name']:<22}{row['outcome'].upper()} {row.get('detail', '')}".rstrip()
            continue
        median, peak, share = row["median_s"], row["peak_bytes"], row.get("bandwidth_share")
        cells = (
            f"{duration(median):>10}",
            f"{(row['p75_s'] - row['p25_s']) / median:>8.0%}" if row["rounds"] > 1 else "   1 run",
            f"{f'{median / ours:.2f}x' if ours else '':>9}",
            f"{'' if peak is None else f'{peak / 1e6:,.1f} MB':>11}",
            f"{'' if share is None else f'{share:.0%}':>9}",
            "  (its result differs)" if row["outcome"] == "inexact" else "",
        )
        yield f"  {row['name']:<22}{''.join(cells)}".rstrip()
