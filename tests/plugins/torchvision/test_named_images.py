"""Training with memory capped: the log names the image at fault."""

import re

import pytest

from plugins.common.named_images import trained

pytestmark = [pytest.mark.slow, pytest.mark.needs("torchvision", "linux")]


def test_torchvisions_image_id():
    found = trained("torchvision.named_images")
    outcome, log = found.run["training"], found.run.log
    assert outcome.error is None and outcome.ran["match_boxes/tiled"], outcome.trace
    assert log.count("is protecting torchvision (") == 1
    assert re.findall(r"Images?: (.*? boxes\))", log) == [
        "image_id 4242 (5,000 boxes)",
        r"'image_id faulty\x1b[2J' (10,000 boxes)",
        "image_id 777 (4,500 boxes)",
    ]
    assert "\x1b" not in log and "image_id 700" not in log
