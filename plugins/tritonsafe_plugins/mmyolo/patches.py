"""mmyolo: the YOLOv7 assigner of 0.2. Its batched assigners are listed only for `status`."""

from tritonsafe import Guard, Plugin
from tritonsafe_plugins import OTHER_DEVICE, later, no_patch

_HOME = "mmyolo.models.task_modules.assigners"
_YOLOV7 = f"{_HOME}.batch_yolov7_assigner:BatchYOLOv7Assigner.simota_assigner"

#: From 0.3 this makes the tensor of each candidate's level, beside the others.
_MEND = "_mlvl_positive_info.new_full"
_HAS_THE_FAULT = later("common.checks:lacks", _MEND, "this release keeps its tensors on one device")

_BATCHED = [
    f"{_HOME}.batch_task_aligned_assigner:BatchTaskAlignedAssigner.forward",
    f"{_HOME}.batch_atss_assigner:BatchATSSAssigner.forward",
    f"{_HOME}.batch_dsl_assigner:BatchDynamicSoftLabelAssigner.forward",
]

plugin = Plugin(
    "mmyolo",
    [
        Guard(_YOLOV7, OTHER_DEVICE, _HAS_THE_FAULT),
        *map(no_patch, _BATCHED),
    ],
    needs=[(target, None) for target in _BATCHED],
)
