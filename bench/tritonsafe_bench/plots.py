"""Results as pictures. The only module that needs matplotlib."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tritonsafe_bench import table
from tritonsafe_bench.contest import OURS

_OURS_COLOUR, _PEER_COLOUR = "#0072b2", "#b3b3b3"


def _draw(entries: list[dict[str, Any]], title: str) -> Figure:
    """A bar for each contender, grouped by case, on a logarithmic scale."""
    rows = sum(len(entry["contenders"]) + 1.4 for entry in entries)
    figure = Figure(figsize=(9, 1.1 + 0.2 * rows), dpi=110)
    axes = figure.subplots()
    times = [row["median_s"] for e in entries for row in e["contenders"] if "median_s" in row]
    left, ticks, y = min(times) / 2, {}, 0.0
    for entry in entries:
        axes.text(left, y, f" {entry['case']}", va="center", weight="bold", size=9)
        ours = entry["contenders"][0].get("median_s")
        for row in entry["contenders"]:
            y += 1
            ticks[y] = row["name"]
            if "median_s" not in row:
                axes.text(left, y, f" {row['outcome']}", va="center", color="#c0392b", size=8)
                continue
            median, is_ours = row["median_s"], row["name"] == OURS
            axes.barh(y, median - left, left=left, color=_OURS_COLOUR if is_ours else _PEER_COLOUR)
            axes.plot([row["p25_s"], row["p75_s"]], [y, y], color="black", linewidth=1)
            ratio = "" if is_ours or not ours else f"  ({median / ours:,.1f}x)"
            axes.text(row["p75_s"], y, f"  {table.duration(median)}{ratio}", va="center", size=8)
        y += 1.4
    span = max(times) / left
    axes.set(xscale="log", xlim=(left, max(times) * span**0.3), ylim=(y - 0.7, -0.8))
    axes.set_xlabel("seconds: median and quartiles (less is better)")
    axes.set_yticks(list(ticks))
    axes.set_yticklabels(list(ticks.values()), size=8)
    axes.set_title(title.replace("$", r"\$"), size=10, loc="left")
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)
    figure.tight_layout()
    return figure


def save(results: dict[str, Any], folder: Path) -> list[Path]:
    """One picture for each op that has a timing."""
    paths = []
    for op in dict.fromkeys(entry["op"] for entry in results["cases"]):
        entries = [entry for entry in results["cases"] if entry["op"] == op and entry["contenders"]]
        if any("median_s" in row for entry in entries for row in entry["contenders"]):
            paths.append(folder / f"{op}.png")
            _draw(entries, f"{op}\n{table.heading(results)}").savefig(paths[-1])
    return paths
