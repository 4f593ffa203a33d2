"""The rows of YOLOX."""

from __future__ import annotations

from tritonsafe import Intercept, Plugin
from tritonsafe.experimental import Patch, reimplement
from tritonsafe_plugins.common import rows
from tritonsafe_plugins.yolox import assigner, losses


def _of_head(head: str) -> list[Patch]:
    return [
        reimplement(
            f"{head}.get_assignments",
            reason=rows.CROWDED,
            read=[assigner.read_until_2023, assigner.read],
            implementations=[assigner.assign_sparse],
            recognizer=assigner.RECOGNIZER,
            examples=assigner.examples,
        ),
        Intercept(
            f"{head}.get_losses",
            reason=rows.ONLY_COUNTS,
            handlers={"int(nlabel[batch_idx])": assigner.count_if_empty},
        ),
        reimplement(
            f"{head}.get_losses",
            reason=rows.BY_IMAGE,
            read=losses.read,
            implementations=[losses.losses_fused],
        ),
    ]


plugin = Plugin(
    "yolox",
    [*_of_head("yolox.models.yolo_head:YOLOXHead"), *_of_head("yolox.models.yolo_head:YoloxHead")],
    needs=[("YOLOXHead.get_assignments", "YoloxHead.get_assignments")],
)
