"""mmrotate 0.3. Its `MaxIoUAssigner` is mmdet's, and the mmdet plugin knows its IoU."""

from tritonsafe import Guard, Plugin
from tritonsafe.plugin import expect

plugin = Plugin(
    "mmrotate",
    [
        Guard(
            "mmrotate.core.bbox.assigners.convex_assigner:ConvexAssigner.assign",
            "it indexes a CPU tensor with an index on the GPU",
            expect(uses="arange"),
        ),
        Guard(
            "mmrotate.core.post_processing.bbox_nms_rotated:multiclass_nms_rotated",
            "it indexes a CPU tensor with an index on the GPU, and fails on input with no rows",
            expect(uses="arange view"),
        ),
    ],
)
