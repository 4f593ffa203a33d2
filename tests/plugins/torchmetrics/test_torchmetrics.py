"""`MeanAveragePrecision` on masks."""

import pytest

from plugins.common import encoding, stages
from support.compare import assert_unchanged

pytestmark = pytest.mark.needs("torchmetrics", "torchvision", "pycocotools", "faster_coco_eval")

SCENARIO = "torchmetrics.evaluation"


class TestEncoding(encoding.EncodingTests):
    scenario, least_mutants = SCENARIO, 15


@pytest.mark.parametrize(
    ("case", "calls"), [("faster_coco_eval", 2 * encoding.TAKEN), ("metrics", 9), ("warnings", 6)]
)
def test_the_state_metrics_and_warnings_are_stocks(case, calls):
    stock, patched = stages.outcomes(SCENARIO, case)
    assert_unchanged(stock, patched)
    assert encoding.calls_of("encode_masks", patched) >= calls


def test_the_metrics_depend_on_the_masks():
    assert 0 < stages.outcomes(SCENARIO, "metrics")[0].value["segm_map"] < 1


def test_a_trial_does_not_repeat_a_warning():
    stock, patched = stages.outcomes(SCENARIO, "warnings_in_trials")
    assert_unchanged(stock, patched)
    _, warned, error = patched.value
    assert len(warned) == 3 and error.startswith("UserWarning")
    (trial,) = stages.runs(SCENARIO)[1]["trials"]
    assert trial["op"] == "encode_masks" and trial["speed_up"]


def test_a_program_with_no_masks_loads_only_the_rows_and_sees_nothing():
    stock, patched = stages.outcomes(SCENARIO, "no_masks")
    assert patched.value == (stock.value[0], ["tritonsafe_plugins.torchmetrics.patches"])
    assert "is protecting" not in stages.runs(SCENARIO)[1].log
