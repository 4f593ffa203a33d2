"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {"yolox": ["yolox.assigners:*_scenes *_autocast"]}

#: Those of the fused assigners, whose kernels run as PTX.
FUSED_SCENES = {"yolox": "yolox.assigners:*_float16"}
