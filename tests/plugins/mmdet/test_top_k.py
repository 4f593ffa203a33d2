"""The top-k assigners, and FCOS's targets."""

import pytest

from plugins.common.top_k import Mutants, TopKTests
from support import releases

pytestmark = pytest.mark.needs("mmdet", "linux")

IS_MMDET_2 = releases.installed("mmdet")[:1] == (2,)


class TestTopK(TopKTests):
    framework = "mmdet"
    assigners = ["sim_ota", "atss", "ddod", "tood", "fcos", "fcos_centres"]
    models = ["atss_model", "fcos_model", "tood_model", "yolox_model"]
    if not IS_MMDET_2:
        assigners += ["soft_label", "soft_label_with_masks"]
        models += ["rtmdet_model"]
        other_cases = ["rtmdet_under_a_cap"]
    taking_nan = ["atss", "ddod", "fcos", "fcos_centres"]
    declined_after = {"soft_label_with_masks": "soft_label"}
    most_costs = {
        "soft_label": (275, 7),
        "sim_ota": (325, 9),
        "atss": (85, 1),
        "tood": (115, 3),
        "fcos": (10, 0),
    }
    mutants = Mutants(functions=8, least_count=400, least_share_rescued=0.6)

    @pytest.mark.parametrize("model", models)
    def test_a_models_losses_and_gradients(self, model):
        self.assert_stocks_losses_and_gradients(model)

    @pytest.mark.skipif(IS_MMDET_2, reason="RTMDet came in mmdet 3")
    def test_rtmdet_takes_a_step_with_15000_boxes(self):
        stock, patched = self.outcomes("rtmdet_under_a_cap")
        assert "can't allocate memory" in stock.error
        assert patched.error is None, patched.trace
        assert "15,000 boxes x 8,400 anchors need about" in self.runs()[1].log
