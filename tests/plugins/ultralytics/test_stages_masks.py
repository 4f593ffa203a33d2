"""The quicker code for masks: the loss, the segment assigner's overlaps, and validation."""

import pytest

from support import processes, releases
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("ultralytics")

SCENARIO = "ultralytics.dense_masks"

#: For each case, the first release that has our code in it.
SINCE = {
    "losses": (8, 0, 196),
    "large_boxes": (8, 0, 196),
    "odd_losses": (8, 0, 196),
    "overlaps": (8, 4, 190),
    "validation": (8, 3, 193),
    "odd_validation": (8, 3, 193),
    "what_others_see": (8, 3, 193),
    "what_a_confusion_matrix_sees": (8, 3, 193),
    "forks": (8, 4, 190),
}


@pytest.fixture(scope="module")
def runs():
    cases = [name for name, first in SINCE.items() if releases.installed("ultralytics") >= first]
    return processes.stock_and_patched(SCENARIO, *cases, "steps")


def outcomes(runs, case):
    if releases.installed("ultralytics") < SINCE[case]:
        pytest.skip("this release lacks that step")
    return [run[case] for run in runs]


@pytest.mark.parametrize("case", SINCE)
def test_it_has_stocks_bits(runs, case):
    assert_unchanged(*outcomes(runs, case))


def test_only_small_boxes_are_worked_on_in_windows(runs):
    outcomes(runs, "losses")
    steps = runs[1]["steps"].value
    assert steps["losses"] >= 12 and "large boxes" not in steps


def test_the_assigner_counts_pixels_in_each_image_that_has_pairs(runs):
    outcomes(runs, "overlaps")
    assert runs[1]["steps"].value["overlaps"] >= 18


def test_validation_uses_the_ops(runs):
    _, patched = outcomes(runs, "validation")
    has_entries = any(entries for _, entries in patched.value)
    assert patched.ran["mask_iou/windows"] >= 8 and runs[1]["steps"].value["resized"] >= 6
    assert bool(patched.ran["encode_masks/windows"]) == has_entries


def test_validation_with_the_patch_of_its_scores_disabled(runs):
    stock, _ = outcomes(runs, "validation")
    disabled = "SegmentationValidator._process_batch"
    patched = processes.run_scenario(SCENARIO, "validation", TRITONSAFE_DISABLE=disabled)
    assert_unchanged(stock, patched["validation"])


def test_masks_of_other_values_are_left_to_stock(runs):
    _, patched = outcomes(runs, "odd_validation")
    assert any("other values than 0 and 1" in x for x in patched.ran.starting_with("declined"))


@pytest.mark.extra
@pytest.mark.needs("gcc", "every_kernel")
def test_validation_on_a_gpu_costs_the_same_for_more_masks():
    if releases.installed("ultralytics") < (8, 4, 190):
        pytest.skip("the costs are those of the newest release")
    runs = processes.stock_and_patched(SCENARIO, "validation_costs", TEST_GPU="sm_90")
    stock, patched = (run["validation_costs"] for run in runs)
    assert (stock.error, patched.error) == (None, None), stock.trace + patched.trace
    assert_same([x[0] for x in patched.value], [x[0] for x in stock.value])
    assert patched.ran["mask_iou/triton"] and patched.ran["encode_masks/triton"]
    for fewer, more in (patched.value[:2], patched.value[2:]):
        assert fewer[1:3] == more[1:3]
