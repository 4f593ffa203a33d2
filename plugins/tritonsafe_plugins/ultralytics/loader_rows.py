"""The rows of ultralytics' data loading."""

from __future__ import annotations

from tritonsafe import Replace
from tritonsafe.experimental import reimplement
from tritonsafe_plugins.common import rows
from tritonsafe_plugins.ultralytics import polygons, samples
from tritonsafe_plugins.ultralytics.shared_rows import in_both_homes, iou_matrix

_POLYGONS = "it holds every object's mask several times over, and resizes a whole image for each"

LOADING = in_both_homes(
    Replace(
        "ultralytics.data.base:BaseDataset.__init__",
        reason=rows.ONLY_COUNTS,
        replacement=samples.check_labels,
    ),
    reimplement(
        "ultralytics.data.utils:polygons2masks_overlap",
        reason=_POLYGONS,
        read=polygons.read_overlap,
        implementations=[polygons.draw_overlapping],
        recognizer=polygons.OVERLAP,
        has_trials=False,
        examples=lambda function: [polygons.OverlapCall.example(function)],
    ),
    reimplement(
        "ultralytics.data.utils:polygons2masks",
        reason=_POLYGONS,
        read=polygons.read_each,
        implementations=[polygons.draw_each],
        recognizer=polygons.EACH,
        has_trials=False,
        examples=lambda function: [polygons.PolygonsCall.example(function)],
    ),
    iou_matrix(
        "ultralytics.utils.metrics:bbox_ioa",
        split="box1",
        need=lambda box1, box2: 16 * len(box1) * len(box2),
    ),
)
