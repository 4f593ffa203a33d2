"""Trials in whole jobs, with a real clock. The kernels run on a GPU, or else as PTX."""

import functools
import re

import pytest

from support import features, processes
from support.compare import assert_unchanged

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("linux", "every_kernel", "gcc"),
    pytest.mark.parametrize(
        "framework", [pytest.param(x, marks=pytest.mark.needs(x)) for x in ("ultralytics", "mmdet")]
    ),
]

#: The assigner, and at least how often a job calls it.
ASSIGNERS = {
    "ultralytics": ("TaskAlignedAssigner._forward", 6),
    "mmdet": ("DynamicSoftLabelAssigner.assign", 8),
}
ON_KERNELS = {} if features.has("cuda") else {"TEST_GPU": "kernels"}


@functools.lru_cache(maxsize=None)
def stock(framework):
    return processes.run_scenario("jobs", framework, TRITONSAFE_DISABLE=1)[framework]


def job(framework, fast="auto", **variables):
    run = processes.run_scenario("jobs", framework, TRITONSAFE_FAST=fast, **variables)
    assert_unchanged(stock(framework), run[framework])
    return run


def test_a_trial_runs_the_kernels_and_the_log_gives_its_verdict(framework):
    run = job(framework, **ON_KERNELS)
    assert run[framework].ran["box_pairs/triton"] and not run[framework].ran["box_pairs/torch"]
    assert run["trials"][0]["outcome"] in ("ours", "stock") and run["trials"][0]["speed_up"] > 0
    verdict = rf"trials: {ASSIGNERS[framework][0]} on cuda:0 .*is [\d.]+x as fast as the stock code"
    assert len(re.findall(verdict, run.log)) == 1 and "differed" not in run.log


def test_every_step_on_the_kernels_gives_stocks_weights(framework):
    run = job(framework, "always", **ON_KERNELS)
    assert run[framework].ran["box_pairs/triton"] >= ASSIGNERS[framework][1]
    assert not run["trials"] and "trials:" not in run.log
    assert not [name for name in run[framework].ran if name.startswith("declined")]


def test_when_ours_is_slow_the_run_settles_on_stock(framework):
    run = job(framework, TEST_OURS="slow")
    first = run["trials"][0]
    assert first["outcome"] == "stock" and first["calls"] >= ASSIGNERS[framework][1] - 2
    assert 2 <= run.log.count("ours took a real batch") <= 2 * len(run["trials"])
    assert "kept the stock code, because ours is 0." in run.log


def test_when_ours_is_wrong_on_real_batches_the_run_keeps_stocks_bits(framework):
    run = job(framework, TEST_OURS="wrong")
    assert run.log.count("ours took a real batch") == 1
    assert run.log.count("differed from the stock code") == 1
    assert [trial["outcome"] for trial in run["trials"]] == ["different"]
