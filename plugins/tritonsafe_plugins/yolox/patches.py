"""YOLOX, and pixeltable-yolox, whose head is `YoloxHead`."""

from tritonsafe import Intercept, Plugin
from tritonsafe_plugins import ONLY_COUNTS, adapted, batched, later

#: Until 2023, and from then.
_ARGUMENTS = (
    "image box_count anchor_count boxes labels predicted strides xs ys scores _ objectness _ _ | "
    "image box_count boxes labels predicted strides xs ys scores objectness"
)
_OF_LOSSES = "_ xs ys strides labels predicted offsets dtype"
_COUNTED = {"int(nlabel[batch_idx])": later("yolox.assigner:count_if_empty")}
_HEADS = "yolox.models.yolo_head:YOLOXHead", "yolox.models.yolo_head:YoloxHead"

plugin = Plugin(
    "yolox",
    [
        *(
            adapted(f"{x}.get_assignments", "yolox.assigner:YoloxAssigner", _ARGUMENTS)
            for x in _HEADS
        ),
        *(Intercept(f"{x}.get_losses", ONLY_COUNTS, _COUNTED) for x in _HEADS),
        *(batched(f"{x}.get_losses", "yolox.head:YoloxLosses", _OF_LOSSES) for x in _HEADS),
    ],
    needs=[("YOLOXHead.get_assignments", "YoloxHead.get_assignments")],
)
