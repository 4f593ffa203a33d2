"""The cases in which tools/add_release.py compares a release with our code."""

#: For each package, `scenario:patterns of cases`.
SCENES = {"maskrcnn_benchmark": ["maskrcnn_benchmark.relaug_statistics:matching"]}
