"""Training with memory capped: the log names the image at fault."""

import importlib.util

import pytest

from plugins.common.named_images import assert_told, trained

pytestmark = [pytest.mark.slow, pytest.mark.needs("mmdet", "linux")]


def test_mmdet_with_mosaics():
    has_mmengine = importlib.util.find_spec("mmengine") is not None
    found = trained("mmdet.named_images", "mosaics", "plain_batch", *["two_ranks"] * has_mmengine)
    assert found.run["mosaics"].ran["box_pairs/tiled"]
    assert_told(found, "mmdet", "assign")
    if has_mmengine:
        assert "on rank 0" in found.logs["ranks.txt"] and "rank 1" not in found.logs["ranks.txt"]
        assert "on rank 1 (10,000 boxes)" in found.logs["ranks.txt.rank1"]
