"""Batches with no objects."""

import pytest

from plugins.common import no_objects


@pytest.mark.extra
@pytest.mark.needs("torchvision")
def test_every_detector():
    assert no_objects.sweep("torchvision.no_objects") == {}
