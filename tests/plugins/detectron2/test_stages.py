"""Each step around the assigner, from the loader to prediction."""

import numpy as np
import pytest

from plugins.common import encoding, stages

pytestmark = pytest.mark.needs("detectron2", "linux")

SCENARIO = "detectron2.stages"

#: For each case, the repairs that it takes.
RESCUES = {
    "targets": ["crop_and_resize"],
}


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    stages.assert_rescued(SCENARIO, case, RESCUES[case])


def test_a_result_that_cannot_fit_names_the_image_and_the_setting():
    stages.assert_too_many_masks_are_explained(SCENARIO, "crowd.png", "TEST.DETECTIONS_PER_IMAGE")


def test_the_warning_comes_as_the_data_set_is_built():
    stages.assert_faulty_labels_are_warned_of(SCENARIO)


def test_detectron2_reads_polygons_with_a_numpy_that_has_no_bool():
    stock, patched = stages.outcomes(SCENARIO, "polygons")
    assert patched.value == ([True], 12)
    assert bool(stock.error) == bool(patched.ran["repaired numpy.bool"]) == ("bool" not in dir(np))


class TestEncoding(encoding.EncodingTests):
    scenario, least_mutants = SCENARIO, 15
