"""The masks that rfdetr predicts."""

import pytest

from plugins.common import stages

pytestmark = pytest.mark.needs("rfdetr", "linux")

SCENARIO = "detr.stages_rfdetr"

#: For each case, the repairs that it takes.
RESCUES = {
    "4k": ["upsample_masks"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])
