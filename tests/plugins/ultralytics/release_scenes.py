"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "ultralytics": [
        "ultralytics.assigners:*_scenes *_autocast",
        "ultralytics.any_release:rotated_nms polygons",
        "ultralytics.outlines:resampling warping",
        "ultralytics.dense_masks:*losses overlaps *validation",
        "detr.of_ultralytics:matchers*",
    ]
}

#: Those of the fused assigners, whose kernels run as PTX.
FUSED_SCENES = {
    "ultralytics": "ultralytics.assigners:detect_*_float16 second_*_float16 rotated_*_float16"
}
