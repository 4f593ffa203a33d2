"""FCOS's fused matching."""

import pytest

from plugins.common.fused import (
    Assigner,
    FusedTests,
)

pytestmark = pytest.mark.needs("torchvision")


class TestFused(FusedTests):
    scenario = "torchvision.assigners"
    assigners = {"fcos": Assigner("fcos")}
