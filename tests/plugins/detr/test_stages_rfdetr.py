"""The masks that rfdetr predicts, and their evaluation."""

import pytest

from plugins.common import encoding, stages
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("rfdetr", "faster_coco_eval", "linux")

SCENARIO = "detr.stages_rfdetr"

#: For each case, the repairs that it takes.
RESCUES = {
    "4k": ["upsample_masks"],
    "matching": ["mask_iou"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])


class TestEncoding(encoding.EncodingTests):
    scenario, least_mutants = SCENARIO, 15


@pytest.mark.parametrize(("case", "is_ours"), [("iou", True), ("iou_left_to_stock", False)])
def test_the_iou_is_stocks(case, is_ours):
    stock, patched = stages.outcomes(SCENARIO, case)
    assert_unchanged(stock, patched)
    assert patched.ran["mask_iou/windows"] >= 4 if is_ours else not patched.ran["mask_iou/windows"]


def test_each_mutant_of_the_iou_gets_its_own_result():
    encoding.assert_only_the_copy_is_fast(stages.outcomes(SCENARIO, "iou_mutants")[1], 15)


@pytest.mark.needs("every_kernel", "gcc")
def test_the_iou_on_a_gpu_has_no_sync_and_launches_that_do_not_grow():
    stock, patched = stages.outcomes(SCENARIO, "iou_on_a_gpu")
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    (stock_costs, expected), (costs, under_autocast) = stock.value, patched.value
    assert_same(under_autocast, expected)
    for count, (launches, syncs, iou) in costs.items():
        assert_same(iou, stock_costs[count][2])
        assert (launches, syncs) == (costs[14][0], 0)
    assert patched.ran["mask_iou/triton"] >= 3
