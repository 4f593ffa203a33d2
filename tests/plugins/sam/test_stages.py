"""The masks that SAM and SAM 2 predict."""

import pytest

from plugins.common import stages

pytestmark = pytest.mark.needs("segment_anything", "sam2", "linux")

SCENARIO = "sam.stages"

#: For each case, the repairs that it takes.
RESCUES = {
    "sam": ["predict_torch"],
    "sam2": ["_predict"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])
