"""YOLO-NAS's assigner, with a padded batch and with one image."""

import pytest

from plugins.common.top_k import Mutants, TopKTests

pytestmark = pytest.mark.needs("super_gradients", "linux")


class TestTopK(TopKTests):
    framework = "super_gradients"
    assigners = ["batched", "one_image"]
    declined_after = {"one_image": "batched"}
    models = ["model"]
    most_costs = {"batched": (220, 2)}
    mutants = Mutants(functions=4, least_count=150, least_share_rescued=0.9)

    @pytest.mark.extra  # common/test_default_settings.py trains the same model
    def test_a_models_losses_and_gradients(self):
        self.assert_stocks_losses_and_gradients("model")
