"""ultralytics: `TaskAlignedAssigner` and its subclasses, on lists of pairs."""

from __future__ import annotations

from typing import Any

from tritonsafe import Plugin, Replace
from tritonsafe_plugins._top_k.assigner import CROWDED, names_in
from tritonsafe_plugins.ultralytics import assigner


def _does_the_work(forward: Any) -> str | None:
    """From 8.3.30 `forward` only calls `_forward`, and retries it when memory runs out."""
    return "this release does the work in _forward" if "_forward" in names_in(forward) else None


def _patch(module: str, method: str) -> Replace:
    target = f"{module}:TaskAlignedAssigner.{method}"
    return Replace(target, CROWDED, assigner.assign, _does_the_work, "break", assigner.example)


plugin = Plugin(
    "ultralytics",
    [
        _patch("ultralytics.utils.tal", "_forward"),
        _patch("ultralytics.utils.tal", "forward"),
        _patch("ultralytics.yolo.utils.tal", "forward"),  # before 8.0.136
    ],
)
