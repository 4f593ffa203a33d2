"""mmyolo: the YOLOv7 assigner of 0.2."""

from __future__ import annotations

from typing import Any

from tritonsafe import Guard, Plugin


def _has_the_fault(assign: Any) -> str | None:
    """From 0.3 the tensor of each candidate's level is made by `new_full`, beside the others."""
    is_mended = "new_full" in assign.__code__.co_names
    return "this release keeps its tensors on one device" if is_mended else None


plugin = Plugin(
    "mmyolo",
    [
        Guard(
            "mmyolo.models.task_modules.assigners.batch_yolov7_assigner:"
            "BatchYOLOv7Assigner.simota_assigner",
            "it indexes a CPU tensor with a mask on the GPU",
            _has_the_fault,
        ),
    ],
    needs=[],
)
