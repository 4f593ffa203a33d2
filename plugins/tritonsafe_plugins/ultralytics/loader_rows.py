"""The rows of ultralytics' data loading."""

from __future__ import annotations

from tritonsafe import Intercept, Replace
from tritonsafe.experimental import reimplement
from tritonsafe_plugins.common import checks, rows
from tritonsafe_plugins.ultralytics import polygons, resampling, samples, strided, warping
from tritonsafe_plugins.ultralytics.shared_rows import in_both_homes, iou_matrix

_POLYGONS = "it holds every object's mask several times over, and resizes a whole image for each"
_ONE_BY_ONE = "it takes polygons one at a time, which is slow"
_STRIDES = "NumPy is slow on an array with these strides"

LOADING = in_both_homes(
    Replace(
        "ultralytics.data.base:BaseDataset.__init__",
        reason=rows.ONLY_COUNTS,
        replacement=samples.check_labels,
    ),
    reimplement(
        "ultralytics.utils.ops:resample_segments",
        reason=_ONE_BY_ONE,
        read=resampling.read,
        implementations=[resampling.resample],
        around=resampling.in_place,
        recognizer=resampling.RECOGNIZER,
        has_trials=False,
        examples=lambda function: [resampling.ResampleCall.example(function)],
    ),
    reimplement(
        "ultralytics.data.augment:RandomPerspective.apply_segments",
        reason=_ONE_BY_ONE,
        read=warping.read,
        implementations=[warping.warp],
        recognizer=warping.RECOGNIZER,
        has_trials=False,
        examples=lambda function: [warping.WarpCall.example(function)],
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
    Intercept(
        "ultralytics.utils.instance:Instances.clip",
        reason=_STRIDES,
        handlers=dict.fromkeys(strided.CLIPS, strided.clipping),
        check=strided.only_clips_in_place,
    ),
    Intercept(
        "ultralytics.data.augment:Format._format_img",
        reason=_STRIDES,
        handlers={"np.ascontiguousarray": strided.making_contiguous},
        check=checks.only_calls("np.ascontiguousarray"),
    ),
    iou_matrix(
        "ultralytics.utils.metrics:bbox_ioa",
        split="box1",
        need=lambda box1, box2: 16 * len(box1) * len(box2),
    ),
)
