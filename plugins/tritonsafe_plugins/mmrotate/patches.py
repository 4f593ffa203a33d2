"""mmrotate 0.3. Its `MaxIoUAssigner` is mmdet's, and the mmdet plugin knows its IoU."""

from tritonsafe import Guard, Plugin
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import OTHER_DEVICE

plugin = Plugin(
    "mmrotate",
    [
        Guard(
            "mmrotate.core.bbox.assigners.convex_assigner:ConvexAssigner.assign",
            OTHER_DEVICE,
            expect(uses="arange"),
        ),
        Guard(
            "mmrotate.core.post_processing.bbox_nms_rotated:multiclass_nms_rotated",
            f"{OTHER_DEVICE}, and fails on input with no rows",
            expect(uses="arange view"),
        ),
    ],
)
