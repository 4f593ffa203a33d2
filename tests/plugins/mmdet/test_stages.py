"""Each step around the assigner, from the loader to prediction."""

import pytest

from plugins.common import encoding, stages
from support import releases

pytestmark = pytest.mark.needs("mmdet", "linux")

SCENARIO = "mmdet.stages"

#: For each case, the repairs that it takes.
RESCUES = {
    "rescaling": ["rescale"],
    "resizing": ["resize"],
    "padding": ["pad"],
    "flipping": ["flip"],
    "choosing": ["__getitem__"],
    "targets": ["crop_and_resize"],
    "pasting": ["_do_paste_mask"],
    "rtmdet": ["upsample_masks"],
    "solov2": ["upsample_masks"],
}


def is_absent(case):
    if case in ("flipping", "choosing"):
        return releases.installed("mmdet") >= (3, 4)
    return releases.installed("mmdet") < (3,) and case in ("rtmdet", "solov2", "too_many_masks")


@pytest.mark.parametrize("case", RESCUES)
def test_a_step_that_does_not_fit_has_stocks_result(case):
    if is_absent(case):
        stages.assert_absent(SCENARIO, case)
    else:
        stages.assert_rescued(SCENARIO, case, RESCUES[case])


def test_a_result_that_cannot_fit_names_the_image_and_the_setting():
    if is_absent("too_many_masks"):
        stages.assert_absent(SCENARIO, "too_many_masks")
    else:
        stages.assert_too_many_masks_are_explained(SCENARIO, "crowd.png", "max_per_img")


def test_the_warning_comes_as_the_data_set_is_built():
    stages.assert_faulty_labels_are_warned_of(SCENARIO)


class TestEncoding(encoding.EncodingTests):
    scenario, least_mutants = SCENARIO, 3
