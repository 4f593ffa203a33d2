"""Results as text."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from tritonsafe_bench.contest import OURS
from tritonsafe_bench.jobs.clock import PARTS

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


def _failure(row: dict[str, Any]) -> str:
    return f"  {row['name']:<22}{row['outcome'].upper()} {row.get('detail', '')}".rstrip()


def _job_lines(entry: dict[str, Any]) -> Iterator[str]:
    """`outside` is all but the network. `start-up` is the rest of the process, before and after."""
    data, timed = entry["data"], [row for row in entry["contenders"] if "parts_s" in row]
    images = f"{data['train_images']} + {data['val_images']} images at {data['side']} px"
    predictions = f", {timed[-1]['predictions_per_image']:.0f} predictions" if timed else ""
    yield f"  {images}, with {data['objects_per_image']:.0f} objects{predictions} each"

    def line(name: str, cells: Iterable[str]) -> str:
        return f"  {name:<12}" + "".join(f"{cell:>10}" for cell in cells)

    yield line("", ("whole", *PARTS, "outside", "start-up"))
    times = []
    for row in timed:
        whole, parts = row["median_s"], row["parts_s"]
        times.append([whole, *map(parts.get, PARTS), whole - parts["network"], row["startup_s"]])
        yield line(row["name"], map(duration, times[-1]))
    if len(times) == 2:
        yield line("speed-up", (f"{stock / ours:.2f}x" for ours, stock in zip(*times)))
    failed = [row for row in entry["contenders"] if row["outcome"] != "ok"]
    yield from map(_failure, failed)
    if not failed:
        yield "  the same weights, predictions and metrics"


def lines(entry: dict[str, Any]) -> Iterator[str]:
    yield f"{entry['op']}: {entry['case']}"
    if "skipped" in entry:
        yield f"  skipped: {entry['skipped']}"
    if "data" in entry:
        yield from _job_lines(entry)
        return
    ours = next((row.get("median_s") for row in entry["contenders"] if row["name"] == OURS), None)
    for row in entry["contenders"]:
        if "median_s" not in row:
            yield _failure(row)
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
