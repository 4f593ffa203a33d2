"""YOLO-NAS's fused assigner."""

import pytest

from plugins.common.fused import (
    Assigner,
    FusedTests,
    assert_model_is_fused,
)

pytestmark = pytest.mark.needs("super_gradients")


class TestFused(FusedTests):
    scenario = "super_gradients.assigners"
    assigners = {
        "batched": Assigner("task_aligned", most_launches=30, most_syncs=1),
        "one_image": Assigner("task_aligned", most_launches=30, most_syncs=1),
    }

    @pytest.mark.extra  # common/test_default_settings.py trains the same model
    def test_a_models_losses_and_gradients(self):
        assert_model_is_fused("super_gradients.assigners", "model", "task_aligned")
