"""Mask R-CNN, from files to metrics: where stock fits, and where it does not."""

import functools

import pytest

from support import memory, processes
from support.compare import assert_unchanged

pytestmark = [pytest.mark.needs("linux"), pytest.mark.slow]


@functools.lru_cache(maxsize=None)
def runs():
    return processes.stock_and_patched("common.whole_mask_rcnn", **memory.STRICT)


@pytest.mark.needs("detectron2", "mmdet")
@pytest.mark.parametrize("framework", ["torchvision", "detectron2", "mmdet"])
def test_mask_rcnn(framework):
    stock, patched = runs()
    assert_unchanged(stock[f"ordinary_{framework}"], patched[f"ordinary_{framework}"])
    crowded = patched[f"crowded_{framework}"]
    assert stock[f"crowded_{framework}"].value == "out of memory"
    assert crowded.error is None and crowded.value != "out of memory", crowded.trace
    assert crowded.ran["repaired match_boxes"]
    assert crowded.ran["repaired project_masks_on_boxes"] or framework != "torchvision"
