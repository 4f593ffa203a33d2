"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "torchvision": [
        "torchvision.models:hard_input ssd",
        "torchvision.assigners:*_scenes *_autocast",
        "torchvision.masks:*_scenes odd_boxes",
    ]
}
