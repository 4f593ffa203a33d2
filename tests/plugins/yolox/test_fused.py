"""The head's fused SimOTA."""

import pytest

from plugins.common.fused import (
    Assigner,
    FusedTests,
    assert_fused,
    assert_model_is_fused,
)
from support.compare import assert_unchanged

pytestmark = pytest.mark.needs("yolox")


class TestFused(FusedTests):
    scenario = "yolox.assigners"
    assigners = {"head": Assigner("dynamic_k", most_launches=150, most_syncs=2)}
    other_cases = ["own_loss", "little_room"]

    def test_a_fork_is_not_fused_and_keeps_its_own_result(self):
        self.assert_fork_is_not_fused("own_loss", "forward")

    def test_padding_is_not_logged_as_a_crowd(self):
        stock, fused = self.outcomes("little_room")
        assert_unchanged(stock, fused)
        assert_fused(fused, "dynamic_k", 1)

    @pytest.mark.extra  # common/test_default_settings.py trains the same model
    def test_a_models_losses_and_gradients(self):
        assert_model_is_fused("yolox.assigners", "model", "dynamic_k")
