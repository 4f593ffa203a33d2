"""FCOS's matching."""

import pytest

from plugins.common.top_k import Mutants, TopKTests

pytestmark = pytest.mark.needs("torchvision", "linux")


class TestTopK(TopKTests):
    framework = "torchvision"
    assigners = ["fcos"]
    models = ["model"]
    most_costs = {"fcos": (25, 0)}
    mutants = Mutants(functions=1, least_count=60, least_share_rescued=0.9)

    def test_a_models_losses_and_gradients(self):
        self.assert_stocks_losses_and_gradients("model")
