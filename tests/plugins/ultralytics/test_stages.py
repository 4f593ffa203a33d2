"""Each step around the assigner, from the loader to prediction."""

import pytest

from plugins.common import stages
from support import releases
from support.compare import assert_same

pytestmark = pytest.mark.needs("ultralytics", "linux")

SCENARIO = "ultralytics.stages"

#: For each case, the repairs that it takes.
RESCUES = {
    "overlap_mask": ["polygon_masks"],
    "each_mask": ["polygon_masks"],
    "copy_paste": ["bbox_ioa"],
    "segment_assigner": ["object_masks", "assign"],
    "boxes": ["match_predictions"],
    "rotated_boxes": ["match_predictions"],
    "poses": ["match_predictions"],
    "masks": ["match_predictions"],
    "confusion": ["confusion_matrix"],
    "rotated_confusion": ["confusion_matrix"],
    "iou": ["box_iou"],
    "saved_masks": ["scale_preds"],
    "plot": ["plot_masks"],
    "process_mask": ["process_mask"],
    "retina_masks": ["process_mask_native"],
    "drawing": ["draw_masks"],
}

#: The first release that has a step.
SINCE = {
    "poses": (8, 0, 66),
    "drawing": (8, 0, 79),
    "rotated_boxes": (8, 0, 235),
    "rotated_confusion": (8, 1, 16),
    "process_mask": (8, 3, 217),
    "saved_masks": (8, 3, 229),
    "segment_assigner": (8, 4, 180),
}

#: The first release in which a step no longer needs a rescue.
UNTIL = {"retina_masks": (8, 4, 83)}


def is_absent(case):
    return not SINCE.get(case, (8,)) <= releases.installed("ultralytics") < UNTIL.get(case, (9,))


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    if is_absent(case):
        stages.assert_absent(SCENARIO, case)
    else:
        stages.assert_rescued(SCENARIO, case, RESCUES[case])


def test_a_result_that_cannot_fit_names_the_image_and_the_setting():
    stages.assert_too_many_masks_are_explained(SCENARIO, "crowd.png", "max_det")


@pytest.mark.needs("dispatch_modes")
def test_a_step_that_fits_has_stocks_launches_and_syncs():
    """Our code for masks has other launches, and runs only if it wins its trial."""
    cases = "boxes", "masks", "confusion", "process_mask", "drawing"
    cases = [x for x in cases if not is_absent(x)]
    stages.assert_stocks_launches_and_syncs(SCENARIO, cases, TRITONSAFE_FAST="never")


def test_polygons_have_stocks_masks_by_our_code():
    stock, patched = stages.outcomes(SCENARIO, "hard_polygons")
    assert_same(patched.value, stock.value)
    own = [
        x for x in stages.runs(SCENARIO)[1]["patches"] if "polygons2" in x["target"] and x["calls"]
    ]
    assert [x["tier"] for x in own] == ["fast"] * 2
    assert not patched.ran.starting_with("declined", "repaired")


def test_256_polygons():
    stock, patched = stages.outcomes(SCENARIO, "256_polygons")
    has_numpy_2 = releases.installed("numpy") >= (2,)
    overflows = has_numpy_2 and releases.installed("ultralytics") < (8, 3, 5)
    assert patched.error is None and patched.value.max() > 255, patched.trace
    assert ("OverflowError" in (stock.error or "")) == overflows
    assert patched.ran["repaired polygon_masks"] == overflows
