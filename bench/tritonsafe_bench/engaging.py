"""For `tritonsafe selftest`: whether a framework's assigners reach their kernels under autocast.

    python -m tritonsafe_bench.engaging FRAMEWORK DEVICE OUTPUT

The output is JSON, with `[name, outcome, detail]` for each assigner.
"""

from __future__ import annotations

import json
import logging
import logging.handlers
import sys
from pathlib import Path

import torch

import tritonsafe
from tritonsafe_bench.cases import assigners, heads
from tritonsafe_bench.cases.scenes import Images
from tritonsafe_kernels.errors import is_out_of_memory

#: Each framework's assigners, with the op that fuses them. Whole steps give autocast's own dtypes.
_FUSED: dict[str, list[tuple[str, assigners.Make, str]]] = {
    "ultralytics": [("YOLO", assigners.yolov8_step, "task_aligned")],
    "mmdet": [
        ("RTMDet", heads.rtmdet_step, "dynamic_k"),
        ("YOLOX", heads.mmdet_yolox_losses, "dynamic_k"),
    ],
    "yolox": [("SimOTA", heads.yolox_losses, "dynamic_k")],
    "super_gradients": [("YOLO-NAS", assigners.yolo_nas, "task_aligned")],
    "torchvision": [("FCOS", assigners.torchvision_fcos, "fcos")],
}

_IMAGES = Images([30, 9], side=192, is_mixed=True)


def _kernel_calls(op: str) -> int:
    return int(tritonsafe.status()["ops"][op][0]["calls"])


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _try(make: assigners.Make, op: str, device: torch.device) -> tuple[str, str]:
    """The first calls are a trial, which compares the kernels' result with the framework's."""
    try:
        run = _IMAGES.in_their_precision(make(_IMAGES, device))
    except Exception as error:
        return "skipped", f"this installation cannot build it: {_first_line(error)}"
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("tritonsafe").addHandler(warnings)
    try:
        run()  # its probes launch the kernels too
        before = _kernel_calls(op)
        run()
    except Exception as error:
        return "skipped" if is_out_of_memory(error) else "failed", _first_line(error)
    has_differed = any(x["outcome"] == "different" for x in tritonsafe.status()["trials"])
    if _kernel_calls(op) > before and not has_differed:
        return "passed", ""
    said = [record.getMessage().partition(": ")[2] for record in warnings.buffer]
    return "failed", said[0] if said else "its calls do not reach the fused kernels"


def main(framework: str, device: str, output: str) -> None:
    rows = [
        (f"{framework} {name}", *_try(make, op, torch.device(device)))
        for name, make, op in _FUSED[framework]
    ]
    Path(output).write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
