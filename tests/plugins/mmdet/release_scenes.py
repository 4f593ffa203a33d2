"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "mmdet": [
        "mmdet.models:hard_input options",
        "mmdet.assigners:*_scenes *_autocast",
        "mmdet.evaluation:encoded left_*",
    ]
}

#: Those of the fused assigners, whose kernels run as PTX.
FUSED_SCENES = {"mmdet": "mmdet.heads:rtmdet*_float16 yolox_*_float16"}
