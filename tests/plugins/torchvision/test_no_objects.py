"""Batches with no objects."""

import pytest

from plugins.common import no_objects
from support import processes

pytestmark = pytest.mark.needs("torchvision")


def test_with_no_proposals_only_the_rpn_has_a_loss():
    case, error = "fasterrcnn_mobilenet_v3_large_320_fpn", "not finite: ['loss_classifier'"
    runs = processes.stock_and_patched("torchvision.no_objects", case)
    found = no_objects.assert_mended(runs, case, ["nothing proposed"], error, {"mean": 1})
    losses = found["nothing proposed"]["losses"]
    assert [name for name in losses if losses[name]] == ["loss_objectness"]


@pytest.mark.extra
def test_every_detector():
    assert no_objects.sweep("torchvision.no_objects") == {}
