"""The mask loss of RTMDet-Ins, in mmdet 3."""

import importlib.util
import os
from functools import partial

import pytest

from plugins.common.scenarios.mask_losses import ALLOCATOR, assert_close, assert_rescued
from support import processes
from support.compare import assert_unchanged

pytestmark = [
    pytest.mark.needs("mmdet", "linux"),
    pytest.mark.skipif(not importlib.util.find_spec("mmengine"), reason="it came in mmdet 3"),
]


@pytest.fixture(scope="module")
def runs():
    run = partial(processes.run_scenario, "mmdet.rtmdet_masks", **ALLOCATOR)
    both = ["masks_that_fit", "masks_costs", "whole_model_under_a_cap", "1000_masks_under_a_cap"]
    both += ["own_weight_runs_short", "own_weight", "whole_model"]
    stock = run("two_ranks", *both, TRITONSAFE_DISABLE=1)
    return stock, run("one_rank_runs_short", *both)


def test_a_loss_that_fits_has_stocks_bits(runs):
    stock, patched = (run["masks_that_fit"] for run in runs)
    assert patched.value.pop("is watched") and not stock.value.pop("is watched")
    assert_unchanged(stock, patched)
    assert_unchanged(*(run["whole_model"] for run in runs))


def test_a_loss_that_fits_costs_a_gpu_next_to_nothing(runs):
    (small, large), (our_small, our_large) = (run["masks_costs"].value for run in runs)
    assert our_small[:2] == small[:2] and our_large[1] == large[1]
    assert large[0] < our_large[0] <= large[0] + 3


def test_a_step_gets_through_a_cap_that_stops_stock(runs):
    assert "loss_mask_by_feat" in runs[0]["whole_model_under_a_cap"].trace
    assert_rescued(runs, runs[0]["whole_model"], "whole_model_under_a_cap", tolerance=1e-3)


def test_a_weight_of_the_loss_itself_keeps_its_gradient(runs):
    assert_unchanged(*(run["own_weight"] for run in runs))
    assert_rescued(runs, runs[0]["own_weight"], "own_weight_runs_short")


def test_ranks_stay_in_step_wherever_one_runs_short(runs):
    stock, patched = runs[0]["two_ranks"], runs[1]["one_rank_runs_short"]
    assert patched.error is None, runs[1].log
    for rank, (found, expected) in enumerate(zip(patched.value, stock.value)):
        assert len(found) == 3
        for number, (place, (results, repairs)) in enumerate(found.items()):
            assert_close(results, expected["nowhere"][0], place, tolerance=1e-4)
            assert repairs == (number + 1 if rank == 0 else 0)


def test_1000_positives_go_through_with_1_gb(runs):
    stock, patched = runs
    assert "can't allocate memory" in stock["1000_masks_under_a_cap"].error
    outcome = patched["1000_masks_under_a_cap"]
    assert outcome.ran["repaired mask_loss"] == 1, outcome.trace
    loss, is_finite, trained_kernels = outcome.value
    assert 0 < loss < 2 and is_finite and trained_kernels == 1000


@pytest.mark.slow
def test_every_mutant_gets_its_own_result():
    stride = os.environ.get("TEST_MUTANT_STRIDE", 3)
    outcome = processes.run_scenario(
        "common.head_forks", "rtmdet_mutants", TEST_MUTANT_STRIDE=stride
    )["rtmdet_mutants"]
    assert outcome.error is None, outcome.trace
    assert outcome.value["copy, rescued"] == 2 and outcome.value["mutant, rescued"] >= 3
