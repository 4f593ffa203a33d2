"""Training with memory capped: the log names the image at fault."""

import pytest

from plugins.common.named_images import CROWD, FAULTY, assert_told, trained

pytestmark = [pytest.mark.slow, pytest.mark.needs("ultralytics", "linux")]


def test_ultralytics_with_mosaics():
    found = trained("ultralytics.named_images")
    assert found.run["mosaics"].ran["box_pairs/tiled"]
    assert_told(found, "ultralytics", "assign")
    assert CROWD in found.run.output and FAULTY in found.run.output
    assert "outside training" not in found.run.output and "outside training" in found.run.log
