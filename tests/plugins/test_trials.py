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

#: The assigner, and at least how often a job calls it. Then the same for the fused one.
ASSIGNERS = {
    "ultralytics": ("TaskAlignedAssigner._forward", 6),
    "mmdet": ("DynamicSoftLabelAssigner.assign", 8),
}
FUSED = {
    "ultralytics": ("TaskAlignedAssigner._forward", 6, "task_aligned/triton"),
    "mmdet": ("RTMDetHead.get_targets", 4, "dynamic_k/triton"),
}


@functools.lru_cache(maxsize=None)
def stock(framework, **variables):
    return processes.run_scenario("jobs", framework, TRITONSAFE_DISABLE=1, **variables)[framework]


def job(framework, fast="auto", is_fused=False, **variables):
    is_pretended = is_fused and not features.has("cuda")
    semantics = {"TEST_CUDA": 1} if is_pretended else {}
    variables.update(semantics, **({"TEST_GPU": "kernels"} if is_pretended else {}))
    run = processes.run_scenario("jobs", framework, TRITONSAFE_FAST=fast, **variables)
    assert_unchanged(stock(framework, **semantics), run[framework])
    return run


def test_a_trial_runs_the_kernels_and_the_log_gives_its_verdict(framework):
    run, (name, _, kernel) = job(framework, is_fused=True), FUSED[framework]
    assert run[framework].ran[kernel] >= 2 and not run[framework].ran["box_pairs/torch"]
    first = run["trials"][0]
    assert first["patch"].endswith(name) and first["outcome"] in ("ours", "stock")
    verdict = rf"trials: {name} on cuda:0 .*is [\d.]+x as fast as the stock code"
    assert len(re.findall(verdict, run.log)) == 1 and "differed" not in run.log


def test_every_step_on_the_kernels_gives_stocks_weights(framework):
    run, (_, calls, kernel) = job(framework, "always", is_fused=True), FUSED[framework]
    assert run[framework].ran[kernel] >= calls and not run[framework].ran["box_pairs/triton"]
    assert not run["trials"] and "trials:" not in run.log
    assert not [name for name in run[framework].ran if name.startswith("declined")]


def test_when_the_fused_kernels_are_wrong_the_lists_take_over(framework):
    run = job(framework, is_fused=True, TEST_OURS="wrong")
    assert run.log.count("ours took a real batch") == 1
    assert run.log.count("differed from the stock code") == 1
    assert run["trials"][0]["outcome"] == "different" and run[framework].ran["box_pairs/triton"]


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
