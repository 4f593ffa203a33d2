"""Rotated NMS and the segment loss. The slow tests need the newest release, and the others any."""

import re
from functools import partial

import pytest
import torch

from plugins.common.scenarios.mask_losses import ALLOCATOR, assert_close, assert_rescued
from support import processes
from support.compare import assert_same, assert_unchanged

pytestmark = pytest.mark.needs("ultralytics", "linux")

NMS = ["nms_of_hard_input", "nms_on_the_threshold", "nms_of_predictions"]
MIXED = ["mixed_masks_under_a_cap", "mixed_masks_short_in_the_backward_pass"]
LARGE_NMS = [f"nms_of_30000_{kind}" for kind in ("scattered", "clustered", "on_one_object")]
ON_A_GPU = ["nms_costs", "nms_short_of_memory", "masks_costs", "masks_with_one_byte_free"]


def _stock_and_patched(both, references):
    run = partial(processes.run_scenario, "ultralytics.heads", *both, **ALLOCATOR)
    return run(*references, TRITONSAFE_DISABLE=1), run()


@pytest.fixture(scope="module")
def runs():
    both = ["masks_that_fit", *MIXED, "whole_loss_under_a_cap", "has_nms", *NMS, "nms_for_export"]
    return _stock_and_patched([*both, "whole_loss"], ["mixed_masks"])


@pytest.fixture(scope="module")
def newest():
    both = ["masks_let_go", "1000_masks_under_a_cap", "separate_masks_under_a_cap", *LARGE_NMS]
    references = ["separate_masks", "1000_masks"]
    return _stock_and_patched([*both, "yolo_segment_train"], references)


@pytest.fixture(scope="module")
def on_a_gpu():
    """Stock's run, and the patched one."""
    variables = {"TEST_GPU": "no kernels", "TRITONSAFE_SCRATCH_MB": 64, "TRITONSAFE_FAST": "never"}
    run = partial(processes.run_scenario, "ultralytics.heads", *ON_A_GPU, **variables)
    return run("nms_with_room", TRITONSAFE_DISABLE=1), run()


@pytest.fixture(scope="module")
def forks():
    cases = "nms_mutants nms_forks reach segment_mutants segment_forks segment_precision"
    run = processes.run_scenario("common.head_forks", *cases.split())

    def value(case):
        assert run[case].error is None, run[case].trace
        return run[case].value

    return value


def _nms(runs, case):
    if not runs[0]["has_nms"].value:
        pytest.skip("rotated boxes came in 8.0.235")
    return (run[case] for run in runs)


@pytest.mark.parametrize("case", NMS)
def test_nms_keeps_stocks_boxes_in_its_order_without_the_matrix(runs, case):
    stock, patched = _nms(runs, case)
    assert patched.error is None and stock.error is None, patched.trace + stock.trace
    (found, matrices), (expected, stock_matrices) = patched.value, stock.value
    assert_same(found, expected)
    assert len(stock_matrices) == len(expected)
    assert not matrices, matrices


def test_tracing_and_the_form_for_export_get_the_stock_code(runs):
    assert_unchanged(*_nms(runs, "nms_for_export"))


def test_a_mask_loss_that_fits_has_stocks_bits(runs):
    stock, patched = (run["masks_that_fit"] for run in runs)
    assert patched.value.pop("is watched") and not stock.value.pop("is watched")
    assert_unchanged(stock, patched)
    assert patched.value["freed"]
    assert_unchanged(*(run["whole_loss"] for run in runs))


@pytest.mark.parametrize("case", MIXED)
def test_a_mask_loss_that_does_not_fit_runs_in_pieces(runs, case):
    assert_rescued(runs, runs[0]["mixed_masks"], case)
    cause = "(need .* free|ran out of memory)"  # a loss of one image at a time is always tried
    assert re.search(f"positives on 92 x 92 mask features {cause}; ran the stock", runs[1].log)


def test_images_that_fit_only_one_at_a_time_give_every_weight_its_gradient(runs):
    assert_rescued(runs, runs[0]["whole_loss"], "whole_loss_under_a_cap", tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", LARGE_NMS)
def test_30000_boxes_take_under_400_mb(newest, case):
    stock, patched = (run[case] for run in newest)
    assert "can't allocate memory" in stock.error
    assert patched.error is None, patched.trace
    is_kept, should_be = patched.value
    assert_same(is_kept, should_be)
    assert is_kept.any() and not is_kept.all()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["1000_masks", "separate_masks"])
def test_large_mask_losses(newest, case):
    assert_rescued(newest, newest[0][case], f"{case}_under_a_cap")


@pytest.mark.slow
def test_a_loss_that_is_kept_holds_no_more_than_stocks(newest):
    assert [run["masks_let_go"].value for run in newest] == [False, False]


@pytest.mark.slow
def test_yolo_segment_train_gets_through_a_cap_that_stops_stock(newest):
    stock, patched = (run["yolo_segment_train"] for run in newest)
    assert "can't allocate memory" in stock.error and "segmentation_loss" in stock.trace
    assert patched.value is True, patched.trace
    assert patched.ran["repaired mask_loss"] == 1


@pytest.mark.slow
def test_with_only_rescues_a_gpu_runs_stock_nms_while_it_fits(on_a_gpu):
    stock, patched = on_a_gpu
    assert_unchanged(stock["nms_costs"], patched["nms_costs"])
    assert "CUDA out of memory" in stock["nms_short_of_memory"].error
    outcome = patched["nms_short_of_memory"]
    assert_same(outcome.value, stock["nms_with_room"].value)
    assert outcome.ran["repaired nms"] == 1


@pytest.mark.slow
def test_a_mask_loss_that_fits_costs_a_gpu_next_to_nothing(on_a_gpu):
    stock, patched = on_a_gpu
    for found, expected in zip(patched["masks_costs"].value, stock["masks_costs"].value):
        assert found[0] <= expected[0] + 2 and found[1] == expected[1] + 1
        assert_same(found[2], expected[2])


@pytest.mark.slow
def test_a_mask_loss_that_would_spill_from_a_gpu_is_rescued_first(on_a_gpu):
    stock, patched = (run["masks_with_one_byte_free"] for run in on_a_gpu)
    assert patched.error is None, patched.trace
    assert patched.ran["repaired mask_loss"] == 1
    assert_close(patched.value, stock.value)


@pytest.mark.slow
def test_every_mutant_of_nms_gets_its_own_result(forks):
    counts = forks("nms_mutants")
    assert counts["copy, fast"] == 3 and not counts["mutant, fast"]
    assert counts["rescued"] > counts["mutant, declined"] / 2 > 3


@pytest.mark.slow
def test_forks_of_nms_are_rescued_where_that_is_right(forks):
    assert forks("nms_forks") == {
        "upright": "used tritonsafe's own code",
        "by distance": "used tritonsafe's own code",
        "own rule": "ran the stock code in pieces",
        "greedy": "nothing",
        "inline IoU": "ran the stock code in pieces",
    }


@pytest.mark.slow
def test_boxes_out_of_reach_stay_under_the_threshold(forks):
    for threshold, (at_reach, at_half, count) in forks("reach").items():
        assert at_reach < threshold < at_half and count > 4000


@pytest.mark.slow
def test_every_mutant_of_the_mask_loss_gets_its_own_result(forks):
    counts = forks("segment_mutants")
    assert counts["copy, rescued"] == 2 and counts["mutant, rescued"] >= 3


@pytest.mark.slow
def test_a_forks_mask_loss_is_rescued_if_its_pieces_add_up(forks):
    assert forks("segment_forks") == {
        "dice of each": "ran the stock code in pieces",
        "dice of all": "nothing",
        "coupled gradient": "nothing",
    }


@pytest.mark.slow
def test_rescues_in_half_precision_and_in_validation(forks):
    found, validated, expected, repairs = forks("segment_precision")
    assert [x.dtype for x in found] == [torch.float32, torch.float16, torch.float16]
    assert_close(found, expected, tolerance=1e-3)
    assert_close([validated], expected[:1])
    assert repairs == 2
