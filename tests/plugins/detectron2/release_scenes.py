"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "detectron2": ["detectron2.models:hard_input rotated", "detectron2.evaluation:encoded left_*"]
}
