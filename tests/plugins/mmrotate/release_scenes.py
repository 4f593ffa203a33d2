"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {"mmrotate": ["mmrotate.models:max_iou"]}
