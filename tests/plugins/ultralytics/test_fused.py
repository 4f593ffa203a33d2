"""The fused task-aligned assigners."""

import pytest

from plugins.common.fused import (
    Assigner,
    FusedTests,
    assert_model_is_fused,
)

pytestmark = pytest.mark.needs("ultralytics")


class TestFused(FusedTests):
    scenario = "ultralytics.assigners"
    assigners = {
        "detect": Assigner("task_aligned", most_launches=30, most_syncs=1),
        "second_top_k": Assigner("task_aligned", most_launches=30, most_syncs=1),
        "rotated": Assigner("task_aligned"),
    }
    other_cases = ["own_iou_fused_deterministic"]

    def test_a_fork_is_not_fused_and_keeps_its_own_result(self):
        self.assert_fork_is_not_fused("own_iou_fused_deterministic", "_OwnIou.iou_calculation")

    def test_a_models_losses_and_gradients(self):
        assert_model_is_fused("ultralytics.models", "yolo26", "task_aligned")
