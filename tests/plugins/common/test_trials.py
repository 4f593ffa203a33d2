"""Trials in whole jobs, with a real clock. The kernels run on a GPU, or else as PTX."""

import functools
import re

import pytest

from support import features, processes
from support.compare import assert_unchanged

pytestmark = [pytest.mark.slow, pytest.mark.needs("linux", "every_kernel", "gcc")]


def in_each_framework(*marks_for_mmdet):
    return pytest.mark.parametrize(
        "framework",
        [
            pytest.param("ultralytics", marks=pytest.mark.needs("ultralytics")),
            pytest.param("mmdet", marks=[pytest.mark.needs("mmdet"), *marks_for_mmdet]),
        ],
    )


#: The assigner, and at least how often a job calls it. Then the same for the fused one.
ASSIGNERS = {
    "ultralytics": ("TaskAlignedAssigner._forward", 6),
    "mmdet": ("DynamicSoftLabelAssigner.assign", 8),
}
FUSED = {
    "ultralytics": ("TaskAlignedAssigner._forward", 6, "task_aligned/triton"),
    "mmdet": ("RTMDetHead.get_targets", 4, "dynamic_k/triton"),
}


#: A real GPU is used where there is one, and is hidden from the jobs that are for a CPU.
ON_A_GPU = {} if features.has("cuda") else {"TEST_GPU": "sm_90"}
ON_A_CPU = {"CUDA_VISIBLE_DEVICES": "-1"}


@functools.lru_cache(maxsize=None)
def stock(framework, **variables):
    return processes.run_scenario("common.jobs", framework, TRITONSAFE_DISABLE=1, **variables)[
        framework
    ]


def job(framework, fast="auto", is_fused=False, **variables):
    device = ON_A_GPU if is_fused else ON_A_CPU
    run = processes.run_scenario(
        "common.jobs", framework, TRITONSAFE_FAST=fast, **device, **variables
    )
    assert_unchanged(stock(framework, **device), run[framework])
    return run


@in_each_framework(pytest.mark.extra)  # test_default_settings.py has mmdet's
def test_a_trial_runs_the_kernels_and_the_log_gives_its_verdict(framework):
    run, (name, _, kernel) = job(framework, is_fused=True), FUSED[framework]
    assert run[framework].ran[kernel] >= 2 and not run[framework].ran["box_pairs/torch"]
    first = run["trials"][0]
    assert first["patch"].endswith(name) and first["outcome"] in ("ours", "stock")
    verdict = rf"trials: {name} on cuda:0 .*is [\d.]+x as fast as the stock code"
    assert len(re.findall(verdict, run.log)) == 1 and "differed" not in run.log


@in_each_framework()
def test_every_step_on_the_kernels_gives_stocks_weights(framework):
    run, (_, calls, kernel) = job(framework, "always", is_fused=True), FUSED[framework]
    assert run[framework].ran[kernel] >= calls and not run[framework].ran["box_pairs/triton"]
    assert not run["trials"] and "trials:" not in run.log
    assert not run[framework].ran.starting_with("declined")


@in_each_framework(pytest.mark.extra)
def test_a_gpu_that_triton_cannot_compile_for_trains_on_torchs_ops(framework):
    """Triton 3.1 came out before the first of these, and no Triton knows the other."""
    gpu = "sm_120" if features.triton_version() < (3, 3) else "sm_990"
    run = processes.run_scenario("common.jobs", framework, TRITONSAFE_FAST="auto", TEST_GPU=gpu)
    assert_unchanged(stock(framework, TEST_GPU="sm_90"), run[framework])
    assert not run[framework].ran[FUSED[framework][2]]
    assert not [name for name in run[framework].ran if name.endswith("/triton")]
    ours = [x for x in run.log.splitlines() if "tritonsafe:" in x and "QUIET" not in x]
    assert len(ours) == 1 and f"dies compiling for {gpu} (LLVM ERROR" in ours[0]


@in_each_framework(pytest.mark.extra)
def test_when_ours_is_slow_on_a_gpu_the_lists_have_a_trial_too(framework):
    run = job(framework, is_fused=True, TEST_OURS="slow")
    fused, *others = run["trials"]
    assert fused["outcome"] == "stock" and fused["patch"].endswith(FUSED[framework][0])
    assert others and {trial["device"] for trial in others} == {"cuda:0"}


@in_each_framework(pytest.mark.extra)
def test_when_the_fused_kernels_are_wrong_the_lists_take_over(framework):
    run = job(framework, is_fused=True, TEST_OURS="wrong")
    assert run.log.count("ours took a real batch") == 1
    assert run.log.count("differed from the stock code") == 1
    assert run["trials"][0]["outcome"] == "different" and run[framework].ran["box_pairs/triton"]


@in_each_framework(pytest.mark.extra)
def test_when_ours_is_slow_the_run_settles_on_stock(framework):
    run = job(framework, TEST_OURS="slow")
    first = run["trials"][0]
    assert first["outcome"] == "stock" and first["calls"] >= ASSIGNERS[framework][1] - 2
    assert 2 <= run.log.count("ours took a real batch") <= 2 * len(run["trials"])
    assert "kept the stock code, because ours is 0." in run.log


@in_each_framework(pytest.mark.extra)
def test_when_ours_is_wrong_on_real_batches_the_run_keeps_stocks_bits(framework):
    run = job(framework, TEST_OURS="wrong")
    assert run.log.count("ours took a real batch") == 1
    assert run.log.count("differed from the stock code") == 1
    assert [trial["outcome"] for trial in run["trials"]] == ["different"]
