"""The promises under stress, in the newest release of each real framework."""

import functools
import re

import pytest

from plugins.common.scenarios import stress
from plugins.common.scenarios.mask_losses import ALLOCATOR
from support import processes
from support.compare import assert_unchanged

pytestmark = [pytest.mark.slow, pytest.mark.needs("linux")]

#: These are about trials. The rest run our code whenever it is exact.
WITH_TRIALS = ("annealed", "own_iou", "loss_runs_once", "ssd_ties")


def frameworks(*names):
    marked = [pytest.param(name, marks=pytest.mark.needs(name)) for name in names]
    return pytest.mark.parametrize("framework", marked)


@functools.lru_cache(maxsize=None)
def run(framework, fast):
    names = [name[5:] for name in vars(stress) if name.startswith(f"case_{framework}_")]
    if fast is None:
        return processes.run_scenario("common.stress", *names, TRITONSAFE_DISABLE=1, **ALLOCATOR)
    names = [name for name in names if name.endswith(WITH_TRIALS) == (fast == "auto")]
    return processes.run_scenario("common.stress", *names, TRITONSAFE_FAST=fast, **ALLOCATOR)


def outcomes(framework, case):
    ways = None, "auto" if case in WITH_TRIALS else "always"
    return [run(framework, fast)[f"{framework}_{case}"] for fast in ways]


def unchanged(framework, case):
    """What ran with tritonsafe, which gave stock's result."""
    stock, patched = outcomes(framework, case)
    assert_unchanged(stock, patched)
    return patched.ran


@frameworks("mmdet", "torchvision")
def test_what_fits_in_stock_fits_in_ours(framework):
    assert unchanged(framework, "huge_boxes")["best_pairs/torch"]


@frameworks("mmdet", "ultralytics")
def test_a_thread_that_draws_during_the_first_assignment(framework):
    assert unchanged(framework, "beside_a_loader")["best_pairs/torch"]
    assert outcomes(framework, "beside_a_loader")[1].value[1] is True
    assert "rules of its own" not in run(framework, "always").log


@frameworks("mmdet")
def test_a_subclass_that_counts_its_calls_is_probed_once(framework):
    """Each call of ours, the three probes' included, ends with two of `best_pairs`."""
    assert unchanged(framework, "with_a_counter")["best_pairs/torch"] == 2 * (20 + 3)


@frameworks("ultralytics")
def test_an_annealed_alpha_is_not_probed_at_each_step(framework):
    """Ours ran for at most four sets of probes and four of the 30 calls."""
    assert 0 < unchanged(framework, "annealed")["best_pairs/torch"] <= 4 * (4 + 4)


@frameworks("ultralytics")
def test_an_iou_that_keeps_state_has_no_trial(framework):
    unchanged(framework, "own_iou")
    assert run(framework, "auto").log.count("may not run this code twice") == 1


@frameworks("torchvision")
def test_a_trial_does_not_run_the_heads_loss_twice(framework):
    unchanged(framework, "loss_runs_once")
    assert run(framework, "auto")["trials"][0]["speed_up"] > 0


@frameworks("torchvision")
def test_ssds_ties_on_a_gpu_keep_stock_quietly(framework):
    unchanged(framework, "ssd_ties")
    trial = run(framework, "auto")["trials"][-1]
    assert trial["outcome"] == "stock" and "can vary" in trial["detail"]
    assert "differed" not in run(framework, "auto").log


@frameworks("ultralytics")
def test_defaults_that_change_after_the_first_call(framework):
    unchanged(framework, "defaults")
    assert "its defaults are not those of its source" in run(framework, "always").log


@frameworks("mmdet", "yolox")
def test_float64_is_left_to_stock_quietly(framework):
    ran = unchanged(framework, "float64")
    assert ran["SimOTAAssigner.assign"] or ran["YOLOXHead.get_assignments"]
    assert "the stock code runs" not in run(framework, "always").log


@frameworks("ultralytics", "yolox")
def test_a_long_run_of_empty_batches_is_warned_of(framework):
    unchanged(framework, "empty")
    assert run(framework, "always").log.count("200 inputs in a row") == 1


@frameworks("ultralytics", "mmdet")
def test_a_rescue_in_the_backward_passs_own_thread_names_the_image(framework):
    _, patched = outcomes(framework, "backward")
    assert patched.value == [{"name": "a.png", "boxes": 31}], patched.trace


@frameworks("ultralytics")
def test_autobatch_keeps_its_batch_and_profiles_once(framework):
    unchanged(framework, "autobatch")
    ordinary, *crowded = outcomes(framework, "autobatch")[0].value
    log = run(framework, "always").log
    assert list(map(int, re.findall(r"more than batch=(\d+) may fit", log))) == crowded
    assert max(crowded) < ordinary and log.count("Using batch-size") == 4 + 1


@frameworks("ultralytics")
def test_autobatchs_error_is_repaired(framework):
    stock, patched = outcomes(framework, "autobatch_error")
    assert "no usable batch size" in stock.error
    repaired, ordinary = patched.value
    assert ordinary <= repaired < ordinary * 1.1 and patched.ran["repaired autobatch"] == 1
