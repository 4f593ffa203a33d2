"""mmyolo: the YOLOv7 assigner of 0.2."""

from tritonsafe import Guard, Plugin
from tritonsafe_plugins import OTHER_DEVICE, later

_HOME = "mmyolo.models.task_modules.assigners.batch_yolov7_assigner"

#: From 0.3 this makes the tensor of each candidate's level, beside the others.
_MEND = "_mlvl_positive_info.new_full"
_HAS_THE_FAULT = later("checks:lacks", _MEND, "this release keeps its tensors on one device")

plugin = Plugin(
    "mmyolo",
    [Guard(f"{_HOME}:BatchYOLOv7Assigner.simota_assigner", OTHER_DEVICE, _HAS_THE_FAULT)],
    needs=[],
)
