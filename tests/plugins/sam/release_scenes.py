"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {
    "sam2": ["sam.any_release:sam2"],
    "segment_anything": ["sam.any_release:segment_anything"],
}
