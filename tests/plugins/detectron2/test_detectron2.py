import re

import pytest

from support import processes
from support.compare import assert_same, assert_unchanged
from tritonsafe_bench.cases import inputs

pytestmark = pytest.mark.needs("detectron2")

RPN, ROI = "RPN.label_and_sample_anchors", "ROIHeads.label_and_sample_proposals"
FUSED = {
    "faster_rcnn": [RPN, ROI, "match_boxes/tiled"],
    "cascade_rcnn": [RPN, ROI, "CascadeROIHeads._match_and_label_boxes"],
    "retinanet": ["RetinaNet.label_anchors", "match_boxes/tiled"],
    "rotated": [f"R{RPN}", f"R{ROI}", "match_boxes/torch"],
    "hard_input": [RPN, "match_boxes/tiled"],
}
LEFT_TO_STOCK = ["subclassed_matcher", "script_and_trace", "script_whole_model"]


@pytest.fixture(scope="module")
def runs():
    return processes.stock_and_patched("detectron2.models", *FUSED, *LEFT_TO_STOCK, "c4_anchors")


@pytest.fixture(scope="module")
def huge():
    return processes.stock_and_patched(
        "detectron2.models", "crowded", "ready_matrix", "nonzero_tuple"
    )


def test_every_patch_applies(runs):
    """But for those of PointRend, FCOS and evaluation, which these models do not import."""
    rows = [p for p in runs[1]["patches"] if p["target"].startswith("detectron2")]
    others = [p["target"] for p in rows if p["state"] != "applied"]
    assert all(re.search("PointRend|FCOS|evaluation", x) for x in others) and len(others) == 6


def test_the_bench_has_the_anchors_of_the_c4_models(runs):
    assert_same(inputs.c4_anchors(), runs[0]["c4_anchors"].value)


@pytest.mark.parametrize("case", FUSED)
def test_fused_matching_gives_stocks_bits(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert all(patched.ran[name] for name in FUSED[case]), patched.ran


@pytest.mark.parametrize("case", LEFT_TO_STOCK)
def test_what_must_run_the_stock_code(runs, case):
    stock, patched = (run[case] for run in runs)
    assert_unchanged(stock, patched)
    assert not patched.ran.starting_with("match_boxes")


@pytest.mark.slow
@pytest.mark.needs("linux")
def test_35000_boxes_go_through_the_rpn_in_under_a_gigabyte(huge):
    stock, patched = huge
    assert "you tried to allocate 17640000000 bytes" in stock["crowded"].error
    assert patched["crowded"].error is None, patched["crowded"].trace
    used, found, expected = patched["crowded"].value
    assert used < 10**9 and found == expected
    assert "repaired match_boxes at" in patched.log and "rpn.py:" in patched.log
    assert "one image has 35,000 boxes. The labels may be faulty" in patched.log


@pytest.mark.slow
@pytest.mark.needs("linux")
@pytest.mark.parametrize(
    ("case", "expected"),
    [("ready_matrix", [2**16, 2**16 + 1]), ("nonzero_tuple", [[2**15], [2**16 - 1]])],
)
def test_past_int_max(huge, case, expected):
    stock, patched = (run[case] for run in huge)
    assert "more than INT_MAX elements" in stock.error
    assert patched.value == expected, patched.trace
    assert patched.ran["repaired nonzero"] == 1
