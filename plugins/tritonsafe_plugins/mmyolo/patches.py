"""The rows of mmyolo."""

from tritonsafe import Guard, Plugin
from tritonsafe_plugins.common import checks, rows

_HOME = "mmyolo.models.task_modules.assigners"

_BATCHED = [
    f"{_HOME}.batch_task_aligned_assigner:BatchTaskAlignedAssigner.forward",
    f"{_HOME}.batch_atss_assigner:BatchATSSAssigner.forward",
    f"{_HOME}.batch_dsl_assigner:BatchDynamicSoftLabelAssigner.forward",
]

plugin = Plugin(
    "mmyolo",
    [
        Guard(
            f"{_HOME}.batch_yolov7_assigner:BatchYOLOv7Assigner.simota_assigner",
            reason=rows.OTHER_DEVICE,
            # From 0.3 this makes the tensor of each candidate's level, beside the others.
            check=checks.lacks(
                "_mlvl_positive_info.new_full",
                otherwise="this release keeps its tensors on one device",
            ),
        ),
        *map(rows.no_patch, _BATCHED),
    ],
    needs=[(target, None) for target in _BATCHED],
)
