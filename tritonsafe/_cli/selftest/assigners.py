"""Whether each installed framework's fused assigner engages under autocast, with default settings.

The bench has inputs for the frameworks, so its `engaging` is the program that tries one. It has a
process of its own, because a framework's import can crash, or change what another finds.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tritonsafe._cli.selftest.checks import FAILED, OUT_OF_TIME, SKIPPED, Check
from tritonsafe._cli.survey import exists
from tritonsafe._dispatch import availability, ties
from tritonsafe._ops.fused import TASK_ALIGNED

_FRAMEWORKS = "ultralytics", "mmdet", "yolox", "super_gradients", "torchvision"


def installed() -> list[str]:
    return [name for name in _FRAMEWORKS if exists(name)]


def check(framework: str, device: torch.device, deadline: float) -> list[Check]:
    """One for each of its assigners."""
    start = time.monotonic()
    reason = availability.problem(device, TASK_ALIGNED.oldest_triton)
    if torch.version.hip and framework != "torchvision":  # whose FCOS has no top-k
        reason = reason or ties.unknown_rule(1)
    rows = [(framework, SKIPPED, reason)] if reason else _rows(framework, device, deadline)
    seconds = round((time.monotonic() - start) / len(rows), 3)
    return [Check("assigners", name, outcome, detail, seconds) for name, outcome, detail in rows]


def _rows(framework: str, device: torch.device, deadline: float) -> list[tuple[str, str, str]]:
    defaults = {name: x for name, x in os.environ.items() if not name.startswith("TRITONSAFE_")}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.json")
        program = ["-m", "tritonsafe_bench.engaging", framework, str(device), str(output)]
        try:
            done = subprocess.run(
                [sys.executable, *program],
                env=defaults,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=max(0, deadline - time.monotonic()),
            )
        except subprocess.TimeoutExpired:
            return [(framework, SKIPPED, OUT_OF_TIME)]
        if output.exists():
            return json.loads(output.read_text(encoding="utf-8"))  # type: ignore[no-any-return]
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return [(framework, FAILED, f"its process ended with status {done.returncode}: {last_line}")]
