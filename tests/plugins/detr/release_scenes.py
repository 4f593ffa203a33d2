"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "rfdetr": [
        "detr.of_rfdetr:matchers steps",
        "detr.evaluation_rfdetr:encoded left_* iou iou_left_*",
    ],
    "transformers": ["detr.of_transformers:matchers* steps"],
    # The packages that checkouts have.
    "src": ["detr.checkouts:matchers steps"],
    "engine": ["detr.checkouts:matchers steps"],
    "models": ["detr.checkouts:matchers steps"],
}
