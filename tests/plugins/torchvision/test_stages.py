"""Masks, from the loader to prediction, and empty targets."""

import pytest

from plugins.common import stages
from support import releases
from support.compare import assert_same

pytestmark = pytest.mark.needs("torchvision", "linux")

SCENARIO = "torchvision.stages"

#: For each case, the repairs that it takes.
RESCUES = {
    "resizing": ["_resize_image_and_masks"],
    "projecting": ["project_masks_on_boxes"],
    "projecting_floats": ["project_masks_on_boxes"],  # which our code leaves to the pieces
    "pasting": ["paste_masks_in_image"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])


def test_a_result_that_cannot_fit_names_the_image_and_the_setting():
    stages.assert_too_many_masks_are_explained(SCENARIO, "image_id 42", "min_size")


def test_empty_lists_are_no_objects():
    stages.assert_empty_lists_are_no_objects(SCENARIO)


def test_empty_targets_that_stock_takes_are_no_repair():
    stock, patched = stages.outcomes(SCENARIO, "odd_shapes_that_stock_takes")
    assert stock.error is None and not any(isinstance(x, str) for x in stock.value)
    assert_same(patched.value, stock.value)
    assert not patched.ran["repaired targets"]


def test_a_box_of_no_width_still_raises_and_is_named():
    stock, patched = (run["no_width"].error for run in stages.runs(SCENARIO))
    assert "positive height and width" in stock and "image_id" not in stock
    assert "positive height and width" in patched and "image_id 42." in patched


def test_a_blank_mask_has_a_box_of_zeros():
    stock, patched = stages.outcomes(SCENARIO, "blank_mask")
    assert patched.value == [[1, 2, 4, 6], [0, 0, 0, 0], [3, 3, 3, 3]], patched.trace
    is_old = releases.installed("torchvision") < (0, 26)
    assert bool(stock.error) == bool(patched.ran["repaired masks_to_boxes"]) == is_old
