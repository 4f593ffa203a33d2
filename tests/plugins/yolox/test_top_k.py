"""SimOTA, on lists of pairs."""

import pytest

from plugins.common.top_k import Mutants, TopKTests

pytestmark = pytest.mark.needs("yolox", "linux")


class TestTopK(TopKTests):
    framework = "yolox"
    assigners = ["sim_ota"]
    models = ["model"]
    most_costs = {"sim_ota": (270, 6)}
    mutants = Mutants(functions=3, least_count=100, least_share_rescued=0.08, stride=3)

    def test_a_models_losses_and_gradients(self):
        self.assert_stocks_losses_and_gradients("model")
