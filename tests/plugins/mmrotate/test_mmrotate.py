import pytest

from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("mmrotate")


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("mmrotate.models")


def test_rotated_boxes_are_assigned_in_chunks(runs):
    stock, patched = (run["max_iou"] for run in runs)
    assert_unchanged(stock, patched)
    assert patched.ran["match_boxes/torch"]


@pytest.mark.parametrize(
    ("case", "like", "message"),
    [
        ("convex_on_another_device", "convex_on_the_cpu", "indices should be either on cpu"),
        ("nms_on_another_device", "nms_on_the_cpu", "indices should be either on cpu"),
        ("nms_of_nothing", "nms_on_the_cpu", "cannot reshape tensor of 0 elements"),
    ],
)
def test_repairs(runs, case, like, message):
    stock, patched = runs
    assert message in stock[case].error
    assert patched[case].error is None, patched[case].trace
    assert_same(patched[case].value, stock[like].value)
