"""Training with memory capped: the log names the image at fault."""

import pytest

from plugins.common.named_images import assert_told, trained

pytestmark = [pytest.mark.slow, pytest.mark.needs("detectron2", "linux")]


def test_detectron2():
    stock = trained("detectron2.named_images", TRITONSAFE_DISABLE=1).run["training"]
    assert "can't allocate memory" in stock.error and "pairwise_iou" in stock.trace
    found = trained("detectron2.named_images")
    assert list(found.logs) == ["log.txt"] and found.run["training"].ran["match_boxes/tiled"]
    assert_told(found, "detectron2", "match_boxes")
