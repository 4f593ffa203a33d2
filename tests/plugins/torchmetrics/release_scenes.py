"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "torchmetrics": [
        "torchmetrics.evaluation:encoded left_to_stock faster_coco_eval metrics warnings"
    ]
}
