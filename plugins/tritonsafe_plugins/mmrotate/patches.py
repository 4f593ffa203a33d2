"""The rows of mmrotate."""

from tritonsafe import Guard, Plugin
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import rows

plugin = Plugin(
    "mmrotate",
    [
        Guard(
            "mmrotate.core.bbox.assigners.convex_assigner:ConvexAssigner.assign",
            reason=rows.OTHER_DEVICE,
            check=expect(uses="arange"),
        ),
        Guard(
            "mmrotate.core.post_processing.bbox_nms_rotated:multiclass_nms_rotated",
            reason=f"{rows.OTHER_DEVICE}, and fails on input with no rows",
            check=expect(uses="arange view"),
        ),
    ],
)
